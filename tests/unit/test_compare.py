"""`rankscope compare`, on runs whose noise and whose differences are known."""

import json
import math
import random
from itertools import pairwise

import pytest

from rankscope._base.histogram import SECONDS_BOUNDS, Histogram
from rankscope._report.comparison.changes import changes
from rankscope._report.comparison.estimates import of_timing
from rankscope._report.comparison.loss_curves import LossCurve, StepValue
from rankscope._report.comparison.profile import Profile
from rankscope._report.reading.losses import LossSeries
from rankscope._report.report import Report
from support.written import command, trained_run


@pytest.fixture
def compare(capsys, tmp_path):
    def compared(*options, a=None, seed=1, **b):
        runs = (trained_run(tmp_path / f"a{seed}", "a", -seed, **a or {}),)
        runs += (trained_run(tmp_path / f"b{seed}", "b", seed, **b),)
        result = command(capsys, "compare", *runs, *options)
        result.json = json.loads(result.out) if "--json" in options else None
        return result

    return compared


def real(result):
    found = result.json["changes"]
    return {(c["kind"], c["name"].partition(" at")[0]): c["verdict"] for c in found}


def changed(result):
    return {key: verdict for key, verdict in real(result).items() if verdict != "noise"}


@pytest.mark.parametrize("exports", [2, 12])
def test_runs_that_differ_only_by_chance_have_no_headline(compare, exports):
    for seed in range(1, 7):
        result = compare(
            "--json", "--fail-above=0", a={"exports": exports}, exports=exports, seed=seed
        )
        assert (result.json["headlines"], result.status) == ([], 0)
        assert real(result)["step", "step time"] == "noise"


@pytest.mark.parametrize("delta", [False, True])
def test_a_slower_loader_is_found_with_its_phase_and_its_function(compare, delta):
    result = compare("--json", data_s=0.04, delta=delta)
    assert changed(result) == dict.fromkeys(
        [("step", "step time"), ("phase", "data"), ("function", "load")], "worse"
    )
    step = result.json["changes"][0]
    assert (step["a"], step["b"]) == pytest.approx((0.102, 0.122), rel=0.04)


def test_a_busier_host_is_noise_until_it_costs_far_more_than_before(compare):
    for seed, (stalls_s, verdict) in enumerate(((0.09, "noise"), (0.3, "worse")), 1):
        result = compare("--json", a={"stalls_s": 0.05}, stalls_s=stalls_s, seed=seed)
        assert real(result)["step", "step time"] == verdict


def test_steps_that_slow_down_halfway_do_not_widen_their_own_band(compare):
    result = compare("--fail-above=10", last_third_s=0.1)
    assert result.status == 1 and "step time rose" in result.err


def curve(seed, steps=400, jump_at=math.inf, noise=0.15, bad_batches=0.0):
    """A falling loss, of which a short run's extremes hold nearly every value."""
    draw = random.Random(seed)
    pace = draw.uniform(0.9, 1.1)

    def loss(step):
        usual = (1 + 3 * math.exp(-step * pace / 150)) * draw.lognormvariate(0, noise)
        return usual * (30 if draw.random() < bad_batches else 8 if step >= jump_at else 1)

    return LossCurve([], {StepValue(step, loss(step)) for step in range(0, steps, 2)})


def loss_verdict(a, b):
    runs = (
        Profile(Report(None, None), "", losses={LossSeries("loss", ()): each}) for each in (a, b)
    )
    [loss] = changes(*runs)
    return loss.verdict


@pytest.mark.parametrize("jump_at", [100, 340, 380, 390])
def test_a_loss_that_jumps_is_worse_however_late(jump_at):
    for seed in range(10):
        healthy, jumped = curve(seed), curve(-seed, jump_at=jump_at)
        assert (loss_verdict(healthy, jumped), loss_verdict(jumped, healthy)) == ("worse", "better")


def test_so_is_one_that_is_seldom_logged():
    def logged(each):
        return LossCurve([], {sample for sample in each.extremes if sample.step % 30 == 8})

    assert loss_verdict(logged(curve(1)), logged(curve(2, jump_at=350))) == "worse"


@pytest.mark.parametrize(("noise", "bad_batches"), [(0.005, 0), (0.15, 0), (0.6, 0), (0.15, 0.01)])
def test_losses_that_differ_by_their_seeds_are_noise(noise, bad_batches):
    curves = [curve(seed, noise=noise, bad_batches=bad_batches) for seed in range(200)]
    assert sum(loss_verdict(*pair) != "noise" for pair in pairwise(curves)) <= 2


def test_the_largest_change_is_the_first_headline(compare):
    result = compare("--json", data_s=0.005, memory=2**32, loss=1.6)
    assert [line.split(" from ")[0].split(" at ")[0] for line in result.json["headlines"][:2]] == [
        "peak memory rose",
        "loss",
    ]
    assert changed(result)["step", "step time"] == "better"


def test_losses_are_compared_at_the_steps_that_both_reached(compare):
    result = compare("--json", a={"exports": 6}, exports=40)
    [loss] = [each for each in result.json["changes"] if each["kind"] == "loss"]
    assert (loss["name"].endswith("-120"), loss["verdict"]) == (True, "noise")


def test_the_limit_sets_the_exit_status(compare):
    assert compare(data_s=0.04).status == 0
    assert compare("--fail-above", "30", data_s=0.04, seed=2).status == 0  # Though `load` doubled.
    result = compare("--fail-above", "10%", data_s=0.04, seed=3)
    assert result.status == 1 and "past the limit of 10%: step time rose" in result.err
    assert compare("--fail-above", "10", a={"data_s": 0.06}, seed=4).status == 0


def test_a_limit_is_not_passed_by_a_run_that_measured_nothing(compare):
    result = compare("--fail-above", "10", exports=0)
    assert result.status == 2 and "cannot tell" in result.err


def test_what_the_runs_were_is_compared_too(compare):
    versions = [{"pytorch.version": version} for version in ("2.12.0", "2.13.0")]
    result = compare(a={"resource": versions[0]}, resource=versions[1], ranks=(0, 1, 2))
    assert "pytorch.version: 2.12.0 in A, 2.13.0 in B" in result.lines
    assert "world_size: 2 in A, 3 in B" in result.lines
    assert "command: train.py --name a in A, train.py --name b in B" in result.lines


def test_with_no_argument_the_last_two_runs_are_compared(capsys, tmp_path, monkeypatch):
    monkeypatch.setenv("RANKSCOPE_DIR", str(tmp_path))
    trained_run(tmp_path / "z", "first", 1, exports=1)
    assert "no second run" in command(capsys, "compare").err
    trained_run(tmp_path / "y", "second", 2, exports=1)
    trained_run(tmp_path / "x", "third", 3, exports=1)
    for given, expected in (([], "second"), (["first"], "first")):
        found = json.loads(command(capsys, "compare", *given, "--json").out)
        assert (found["a"]["job_id"], found["b"]["job_id"]) == (expected, "third")


@pytest.mark.parametrize("bounds", [None, SECONDS_BOUNDS])
def test_warm_up_is_left_out_and_a_regular_stall_is_not(bounds):
    def estimate(values):
        (calls := Histogram(bounds)).add(sorted(values))
        return of_timing([calls.read()], [])

    draw = random.Random(0)
    steps = [draw.uniform(0.16, 0.19) for _ in range(1000)]
    assert estimate([300.0, *steps]).value == pytest.approx(0.175, rel=0.03)
    assert estimate([*steps, *[3.75] * 40]).value == pytest.approx(0.302, rel=0.03)
    assert estimate(steps[:4]).error == math.inf

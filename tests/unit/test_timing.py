"""From marks to findings, for simulated ranks whose true times are known."""

import gc
import random
import sys
import time
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rankscope._base import names
from rankscope._diagnosis import goodput
from rankscope._diagnosis.verdict import diagnose
from rankscope._model.codec import replace
from rankscope._model.evidence import Evidence
from rankscope._model.parts.gpu import Gpu
from rankscope._probes.timing import tracker
from rankscope._probes.timing.gaps import Gaps, computes_loss
from rankscope._probes.timing.split import StepSplitter
from rankscope._probes.timing.tracker import (
    BACKWARD,
    CHECKPOINT,
    DATA,
    FORWARD,
    NO_GRAD,
    OPTIMIZER,
    OTHER,
    UPDATED,
    WAITING,
)
from support.timed_ranks import END, Job, on


def marked(*stays):
    """From (code, seconds) pairs, as a queue holds them."""
    queue, now = [], 100.0
    for code, seconds in stays:
        queue += [now, code]
        now += seconds
    return queue


def phases_of(*stays, before=()):
    splitter = StepSplitter()
    splitter.guesses = 0
    run = splitter.split(marked(*before, (END, 0), *stays, (END, 0)))[-1]
    found = {name: round(each[-1], 6) for name, each in zip(names.PHASES, run.phases, strict=True)}
    found |= {"waiting": round(run.waiting[-1], 6), "pause": round(run.pause_s, 6)}
    return {name: seconds for name, seconds in found.items() if seconds}


def test_the_loss_is_part_of_the_forward_pass_and_a_wait_is_part_of_its_phase():
    assert phases_of(
        *((DATA, 1), (OTHER, 2), (FORWARD, 3), (FORWARD | WAITING, 4), (OTHER, 5)),
        *((BACKWARD, 6), (BACKWARD | WAITING, 7), (OTHER, 8), (OPTIMIZER, 9)),
    ) == {"data": 1, "forward": 12, "backward": 13, "optimizer": 9, "other": 10, "waiting": 11}


@pytest.mark.parametrize(
    ("line", "phase"),
    [("loss = errors.mean()", "forward"), ("inputs, labels = get_batch()", "other")],
)
def test_samples_tell_a_fetch_between_the_passes_from_the_loss(tmp_path, line, phase):
    (script := tmp_path / "train.py").write_text(f"here = sys._getframe()  # {line}")
    exec(compile(script.read_text(), str(script), "exec"), scope := {"sys": sys})
    splitter = StepSplitter(gaps := Gaps())
    gaps.note_sample(103.0, computes_loss([scope["here"]], {scope["here"].f_code}))
    [run] = splitter.split(marked((END, 0), (FORWARD, 1), (OTHER, 5), (BACKWARD, 1), (END, 0)))
    assert run.phases[names.PHASES.index(phase)][0] >= 5


def test_a_closure_is_not_the_optimizers_time():
    closure = ((OPTIMIZER, 1), (FORWARD, 2), (OPTIMIZER, 3), (BACKWARD, 4), (OPTIMIZER, 5))
    assert phases_of(*closure) == {"forward": 5, "backward": 4, "optimizer": 5, "other": 1}


def test_a_forward_pass_that_was_not_seen_is_assumed_only_after_a_batch():
    assert phases_of((DATA, 1), (OTHER, 2), (BACKWARD, 3))["forward"] == 2
    assert phases_of((OTHER, 2), (BACKWARD, 3)) == {"other": 2, "backward": 3}


@pytest.mark.parametrize("batches", [3, 3_000], ids=["short", "with too many marks to keep"])
def test_an_evaluation_is_a_pause_and_a_frozen_model_is_not(batches):
    training = [(NO_GRAD, 4), (FORWARD, 1), (BACKWARD, 1)]
    before = [(END, 0), *training] * 2
    assert phases_of(*training, before=before) == {"forward": 5, "backward": 1}
    splitter, evaluation = StepSplitter(), [(NO_GRAD, 9), (DATA, 1)] * batches
    queue = marked(*before, (END, 0), *evaluation, *training, (END, 0))
    *_, run = (r for at in range(0, len(queue), 1000) for r in splitter.split(queue[at:][:1000]))
    assert run.pause_s == pytest.approx(10 * batches + 4, abs=10 * (batches > 3))
    assert run.phases[BACKWARD] == [1] and len(splitter._codes) == 1


def test_a_checkpoint_counts_though_no_step_follows_it():
    splitter = StepSplitter()
    splitter.split(
        marked((END, 1), (CHECKPOINT, 2), (OTHER, 1), (END, 1), (CHECKPOINT, 4), (OTHER, 0))
    )
    assert splitter.checkpoint_s == 6


STATES = st.sampled_from([*range(7), *range(WAITING, WAITING + 7), OTHER | UPDATED, END, END])


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.lists(st.tuples(STATES, st.integers(0, 300)), max_size=60), st.integers(1, 9))
def test_phases_add_up_to_each_step_however_the_marks_arrive(stays, at_once):
    queue = marked((END, 0.125), *((code, n / 1024) for code, n in stays), (END, 0))
    splitter, size = StepSplitter(), 2 * at_once
    runs = [r for at in range(0, len(queue), size) for r in splitter.split(queue[at : at + size])]
    ends = [at for at, code in zip(queue[::2], queue[1::2], strict=True) if code == END]
    seconds = [each for run in runs for each in run.seconds]
    assert seconds == [b - a for a, b in pairwise(ends)]
    assert [sum(step) for run in runs for step in zip(*run.phases, strict=True)] == seconds
    assert sum(sum(run.own_s) + sum(run.waiting) for run in runs) == sum(seconds)


@pytest.mark.parametrize("phase", ["data", "forward", "backward", "other"])
@pytest.mark.parametrize("every", [1, 7], ids=["steadily", "in bursts"])
@pytest.mark.parametrize("healthy_s", [0, 60], ids=["from the start", "later"])
def test_a_rank_15_percent_slower_is_named_with_its_phase_and_cost(phase, every, healthy_s):
    job = Job().run(healthy_s)
    before = job.steps
    [found] = job.run(40, on([1], every, **{phase: 0.0105 * every})).open
    assert job.kinds == [("straggler", 1)] and found.details.phase == phase
    assert found.details.cost_s == pytest.approx((job.steps - before) * 0.0105, rel=0.1)
    assert found.details.lag_s == pytest.approx(0.0105, rel=0.1)


@pytest.mark.parametrize(("exchange_s", "kinds"), [(0.1, [("straggler", 1)]), (0.3, [])])
def test_a_slow_network_hides_a_straggler_only_once_it_costs_little(exchange_s, kinds):
    assert Job(exchange_s=exchange_s).run(40, on([1], forward=0.0105)).kinds == kinds


@pytest.mark.parametrize(
    ("extra", "cause", "words"),
    [
        ({"other": 0.03, "gc": 0.03, "load": 0.03}, "garbage_collection", "garbage collection"),
        ({"data": 0.01, "forward": 0.01, "backward": 0.01, "cpu": 0.03}, "cpu", "for a CPU"),
        ({"data": 0.03, "load": 0.03}, "function", "the time in load"),
        ({"data": 0.01, "forward": 0.01, "backward": 0.01}, "unknown", "step). It has cost"),
    ],
)
def test_the_deepest_cause_is_given_or_none(extra, cause, words):
    [found] = Job().run(8, on([2], **extra)).open
    assert found.details.cause == cause and words in found.summary


@pytest.mark.parametrize(("clock_hz", "cause"), [(1.1e9, "gpu_throttled"), (1.9e9, "phase")])
def test_a_power_cap_is_the_cause_only_of_a_slower_clock(clock_hz, cause):
    job = Job()
    for rank, hertz in zip(job.ranks, (1.9e9, clock_hz, 1.9e9), strict=True):
        rank.parts = [Gpu("a", throttled=["power cap"], clock_hz=hertz)]
    assert job.run(8, on([1], backward=0.03)).open[0].details.cause == cause


@pytest.mark.parametrize(("late", "lags"), [(0, [0.02]), (1, [0.0075]), (2, [])])
def test_work_that_fits_into_a_pipelines_bubble_costs_nothing(late, lags):
    job = Job()
    for rank in job.ranks[1:]:
        rank.upstream = rank.number - 1
    found = job.run(8, on([late], other=0.02)).open
    assert [each.details.lag_s for each in found] == pytest.approx(lags)


def test_a_slow_node_is_named_whole_and_recovers():
    job = Job(size=8).run(10, on([4, 5], forward=0.03))
    assert job.kinds == [("straggler", 4), ("straggler", 5)]
    assert "With 1 other late rank" in job.open[0].summary
    assert job.run(20).open == []


@pytest.mark.parametrize("seed", range(3))
def test_uneven_batches_accuse_nobody(seed):
    assert Job(size=2, jitter=0.5, seed=seed).run(600).kinds == []


def test_one_mishap_and_rank_zeros_pauses_accuse_nobody():
    assert Job().run(30).run(4, on([1], data=0.05)).run(30).kinds == []
    job = Job().run(120, on([0], every=40, other=1.0))
    assert job.kinds == []
    training = goodput.training_of(
        [goodput.RankTime(1.0, job.steps, rank.clock.training_s, 0) for rank in job.ranks]
    )
    assert training.training_s == pytest.approx(job.steps * 0.07, rel=0.03)


@pytest.mark.parametrize(("chance", "stall_s"), [(0.01, 0.4), (0.05, 0.1)])
def test_stalls_that_strike_any_rank_by_chance_accuse_nobody(chance, stall_s):
    draw = random.Random(0)

    def extra(rank, step):
        return {"data": stall_s} if draw.random() < chance else {}

    assert [job.kinds for job in (Job(size=2).run(40, extra) for _ in range(20)) if job.kinds] == []


@pytest.mark.parametrize(("busy", "kinds"), [(0.98, [("slow_input",)]), (0.5, [("straggler", 1)])])
def test_a_loader_is_to_blame_only_if_the_others_have_time_to_spare(busy, kinds):
    def extra(rank, step):
        return {"samples": 5, "busy": 5 * (1 if rank == 1 else busy), "data": 0.1 * (rank == 1)}

    assert Job().run(20, extra).kinds == kinds


def test_a_job_that_slows_down_says_since_when_and_where(monkeypatch):
    job = Job()
    monkeypatch.setattr("rankscope._probes.timing.pace.time.time", lambda: job.now)
    assert job.run(30).run(5, on([0, 1, 2], forward=0.04)).run(5).kinds == []
    [found] = job.run(15, on([0, 1, 2], forward=0.04)).open
    assert (found.kind, found.details.phase) == ("slowdown", "forward")
    assert found.details.since == pytest.approx(41, abs=1)
    assert "110 ms where it took 70 ms" in found.summary
    assert job.run(3).open == []


def test_ranks_that_do_not_wait_for_each_other_are_not_compared():
    quick, slow = Job(size=2).run(8), Job(size=2).run(8, on([0, 1], forward=0.02))
    ranks = [replace(r.evidence(), rank=n) for n, r in enumerate([*quick.ranks, *slow.ranks])]
    assert diagnose(Evidence(ranks, 4)) == []


def test_garbage_collections_are_timed_by_a_callback_that_runs_no_python(monkeypatch):
    monkeypatch.setattr(tracker.gc, "callbacks", added := [])
    (own := tracker.PhaseTracker()).time_garbage_collections()
    monkeypatch.undo()
    frames = []
    gc.callbacks.extend(added)
    try:
        began = time.perf_counter()
        sys.setprofile(lambda frame, event, _: event == "call" and frames.append(frame.f_code))
        gc.collect()
    finally:
        sys.setprofile(None)
        took = time.perf_counter() - began
        gc.callbacks.remove(*added)
    assert 0 < own.garbage_collection_s() <= took
    assert not [code for code in frames if "rankscope" in code.co_filename]

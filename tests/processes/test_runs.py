"""Real processes that only use the library: telling their runs apart, and their losses."""

import json
import re

import pytest

from rankscope._report.reading.losses import LossSeries, of_training
from rankscope._report.reading.reruns import Lifetime, RankHolder, split
from support import free_address, python
from support.written import command

TRAINING = """
    import multiprocessing, random
    event("day", name_of_day=os.environ["DAY"])
    for _ in range(2):  # As a loader's workers do, in each epoch.
        child = multiprocessing.get_context("fork").Process(target=event, args=("loaded",))
        child.start(), child.join()
    for step in range(200):
        prof(abs, name="work")(1)
        loss = random.uniform(0.9, 1.1) * (float(os.environ["FACTOR"]) if step >= 170 else 1)
        put_metric("loss", loss, attributes={"split": "train"})
        put_metric("loss", random.uniform(49, 51), attributes={"split": "val"})
        put_metric("loss", 700.0, "test")
        if step % 5 == 4:
            rankscope.flush()
    if os.environ["DAY"] == "monday" and os.environ["RANK"] == "1":
        raise ValueError("an old error")
"""


@pytest.fixture(scope="module")
def week(tmp_path_factory):
    """Runs of two ranks on one port, with one folder. The first two end badly."""
    folder, (host, port) = tmp_path_factory.mktemp("week"), free_address().split(":")
    place = {"MASTER_ADDR": host, "MASTER_PORT": port, "WORLD_SIZE": 2, "RANKSCOPE_DIR": folder}
    for day, factor in (("monday", 8), ("tuesday", "nan"), ("wednesday", 1), ("thursday", 1)):
        for rank in range(2):
            python(TRAINING, check=False, RANK=rank, DAY=day, FACTOR=factor, **place)
    return folder


@pytest.fixture
def ids(week, capsys, monkeypatch):
    monkeypatch.setenv("RANKSCOPE_DIR", str(week))
    return [run["job_id"] for run in json.loads(command(capsys, "runs", "--json").out)]


def test_each_run_on_one_port_is_a_run_of_its_own(ids, capsys):
    assert len(set(ids)) == 4 and all(each.startswith(ids[-1]) for each in ids)
    for name in ("report", "top", "logs"):
        assert "an old error" in command(capsys, name, ids[0]).out
        assert "an old error" not in command(capsys, name).out
    lines = command(capsys, "logs").out
    assert (
        re.findall("name_of_day=(\\w+)", lines) == ["thursday"] * 2 and lines.count("loaded") == 4
    )
    compared = json.loads(command(capsys, "compare", "--json").out)
    assert [compared[each]["job_id"] for each in "ab"] == ids[-2:]


def test_the_loss_is_that_of_the_training_and_the_others_are_kept_apart(ids, capsys):
    [shown] = re.findall(r"loss ([\d.]+)", command(capsys, "top").out)
    assert 0.9 <= float(shown) <= 1.1
    values = json.loads(command(capsys, "report", "--json").out)["metrics"]
    assert [(v["attributes"], round(v["value"], -1)) for v in values if v["rank"] == 0] == [
        ({"metric.group": "test"}, 700),
        ({"split": "train"}, 0),
        ({"split": "val"}, 50),
    ]
    changes = json.loads(command(capsys, "compare", "--json").out)["changes"]
    assert [
        (c["name"].partition(" at ")[0], round(c["b"], -1), c["verdict"])
        for c in changes
        if c["kind"] == "loss"
    ] == [
        ("loss", 0, "noise"),
        ("loss {split=val}", 50, "noise"),
        ("loss {metric.group=test}", 700, "noise"),
    ]


@pytest.mark.parametrize(("run", "said"), [(0, "loss at steps"), (1, "and as nan in B")])
def test_a_loss_that_jumps_or_ends_as_nan_fails_the_gate(ids, capsys, run, said):
    result = command(capsys, "compare", ids[-1], ids[run], "--fail-above=10")
    assert result.status == 1 and said in result.err
    assert "loss" not in command(capsys, "compare", ids[run], ids[-1], "--fail-above=10").err


@pytest.mark.parametrize(
    ("series", "chosen"),
    [
        ("loss:split=val loss:split=train", 1),
        ("loss: loss:stage=Validation", 0),
        ("loss:training=False loss:training=True", 1),
        ("loss:split=train,epoch=0 loss:split=train,epoch=1", 1),
        ("loss:split=eval rankscope.loss:", 1),
        ("loss:task=a loss:task=b rankscope.loss:", 2),
        ("loss:dataset=medieval rankscope.loss:", 0),
    ],
)
def test_the_training_loss_is_told_by_its_attributes(series, chosen):
    found = [
        LossSeries.of(name, dict(re.findall(r"(\w+)=(\w+)", pairs)))
        for name, pairs in (each.split(":") for each in series.split())
    ]
    assert of_training(found) == found[chosen]


@pytest.mark.parametrize(
    ("writers", "runs"),
    [
        ("a:0:0:1-5 b:0:1:1-5 c:1:0:6-9 d:1:1:6-9", ["abcd"]),
        ("a:0:0:1-5 b:1:0:6-9 c:0:0:10-12", ["ab", "c"]),
        ("a:0:0:1-9 b:0:0:2-3 c:0:0:4-5", ["abc"]),
        ("a:0:0:1-5 b:0:1:6-9 c:0:0:7-9", ["a", "bc"]),
        ("a:0:0:1-5 b:0:1:1-inf c:0:1:6-9 d:0:0:7-9", ["ab", "cd"]),
    ],
    ids=["a restart", "and a rerun", "a rank's subprocesses", "more ranks", "a rank left over"],
)
def test_a_run_begins_when_a_rank_that_has_ended_is_taken_again(writers, runs):
    """Each writer has its attempt, its rank and its life."""
    fields = {name: rest for name, *rest in (each.split(":") for each in writers.split())}
    members = {name: RankHolder(int(each[0]), int(each[1]), name) for name, each in fields.items()}
    found = split(members, lambda name: Lifetime(*map(float, fields[name][2].split("-"))))
    assert ["".join(each) for each in found] == runs

"""The rules for known wastes and for a straggler's line, on simulated ranks."""

import pytest

from rankscope._diagnosis.verdict import diagnose
from rankscope._model.codec import replace
from rankscope._model.evidence import Evidence, Rank
from rankscope._model.parts import Parts
from rankscope._model.parts.hotspots import Hotspot, Hotspots, RecentHotspots
from rankscope._model.parts.progress import StepCount
from rankscope._model.parts.throughput import BatchSize
from rankscope._model.parts.wastes import Cpus, Loading, Recompilations, Recompiled, Restarts
from support.timed_ranks import Job, on

SHAPE = "tensor 'x' size mismatch at index 0. expected 32, actual 33"
EACH_STEP = Recompiled("scale", "train.py", 15, 100.0, 1, 130.0, 30, 30, 20.0, 30, SHAPE)


def compiling(*functions, steps=31):
    ranks = [
        Rank(rank, "a", parts=Parts([StepCount(steps), Recompilations([each] if each else [])]))
        for rank, each in enumerate(functions)
    ]
    return diagnose(Evidence(ranks, len(ranks)))


@pytest.mark.parametrize(
    ("changes", "cure"),
    [
        ({}, "mark_dynamic"),
        ({"is_static": True}, "without dynamic=False"),
        ({"guard": "self.step == 7"}, "Python number a tensor"),
        ({"guard": "len(self.cache) == 7"}, "Keep that value the same"),
        ({"guard": ""}, "outside the loop"),
        ({"has_hit_limit": True, "steps": 1, "seconds": 0.2}, "recompile_limit"),
    ],
)
def test_the_cure_for_recompiling_fits_the_guard(changes, cure):
    function = replace(EACH_STEP, **changes)
    [found] = compiling(function, function)
    assert (found.kind, found.ranks, found.cost_s) == ("recompilation", [], function.seconds)
    assert "scale (train.py:15)" in found.summary and cure in found.advice


def test_a_rank_that_recompiles_alone_is_named():
    assert [each.ranks for each in compiling(None, EACH_STEP)] == [[1]]


def test_recompiling_that_is_brief_rare_or_over_is_no_finding():
    assert not compiling(replace(EACH_STEP, steps=5))
    assert not compiling(replace(EACH_STEP, last_at=86_400.0))
    assert not compiling(EACH_STEP, steps=200)


def job_with(*parts, size=2, seconds=8, **extra):
    job = Job(size)
    for rank in job.ranks:
        rank.parts = list(parts)
    return job.run(seconds, on(range(size), **extra))


@pytest.mark.parametrize(
    ("cpus", "cause", "cure"),
    [
        (Cpus(1, [(0, 0)], 64, None, False), "pinned", "taskset"),
        (Cpus(64, [(0, 63)], 64, None, True), "threads", "OMP_NUM_THREADS=16"),
        (Cpus(16, [(0, 63)], 64, 8.0, True), "threads", "OMP_NUM_THREADS=2"),
    ],
)
def test_ranks_that_wait_for_cores_by_their_own_settings(cpus, cause, cure):
    [found] = job_with(cpus, size=4, cpu=0.03).open
    assert (found.kind, found.details.cause) == ("cpu_contention", cause) and cure in found.advice
    assert not job_with(cpus, size=4, cpu=0.001).kinds


@pytest.mark.parametrize(
    "cpus",
    [Cpus(1, [(0, 1)], 2, None, False), Cpus(64, [(0, 63)], 64, None, False)],
    ids=["a small host", "threads that are never used"],
)
def test_no_setting_is_blamed_where_none_would_help(cpus):
    assert not job_with(cpus, size=4, cpu=0.03).kinds


@pytest.mark.parametrize(
    ("loading", "cure"),
    [
        (Loading(0), "num_workers above 0"),
        (Loading(2), "more workers than its 2"),
        (Loading(8), "16 loader workers for 16 cores"),
        (Loading(2, Restarts(9, 0.3, 1.0, 10, 0.02, 9.0, False)), "more workers than its 2"),
        (Loading(2, Restarts(9, 6.0, 1.0, 10, 0.6, 9.0, False)), "Pass persistent_workers=True"),
        (Loading(2, Restarts(9, 6.0, 1.0, 10, 0.6, 9.0, True)), "Make it once"),
    ],
)
def test_the_cure_for_a_slow_loader_fits_its_settings(loading, cure):
    [found] = job_with(loading, Cpus(1, [(0, 15)], 16, None, False), seconds=12, data=0.1).open
    assert found.kind == "slow_input" and cure in found.advice


def lines(**shares):
    return Hotspots(200, [Hotspot(name, "train.py", 7, s, "other") for name, s in shares.items()])


@pytest.mark.parametrize(("tokens", "cause"), [(1500, "larger_batches"), (1050, "phase")])
def test_a_straggler_with_more_tokens_is_said_to_have_them(tokens, cause):
    job = Job()
    for rank in job.ranks:
        rank.parts = [BatchSize(16, 8, tokens if rank.number == 1 else 1000)]
    [found] = job.run(10, on([1], forward=0.03)).open
    assert found.details.cause == cause
    assert ("1,500 a step against 1,000" in found.summary) == (tokens == 1500)


def test_a_stragglers_line_is_added_once_there_are_samples():
    job = Job().run(10, on([1], other=0.03))
    assert job.open[0].details.hotspot is None
    for rank in job.ranks:
        rank.parts = [RecentHotspots(lines(model=0.6, log=0.3 * (rank.number == 1)))]
    [found] = job.run(2, on([1], other=0.03)).open
    assert "at train.py:7 in log" in found.summary


def test_a_slowdown_names_the_line_that_grew():
    job = Job().run(20)
    for rank in job.ranks:
        rank.parts = [RecentHotspots(lines(model=0.55, log=0.45), lines(model=0.95, log=0.05))]
    [found] = job.run(15, on(range(3), other=0.05)).open
    assert found.kind == "slowdown" and found.summary.endswith("at train.py:7 in log")

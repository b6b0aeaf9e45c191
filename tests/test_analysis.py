"""Verdicts on evidence that no job on one CPU machine produces: NCCL's, and a cluster's."""

import random
import signal

import pytest

from rankscope._base.records import NO_SPAN
from rankscope._diagnosis.exits import Exit, communication_ending
from rankscope._diagnosis.hangs import RankState, diagnose
from rankscope._diagnosis.stragglers import WINDOW_SAMPLES, Pace, find_stragglers
from rankscope._diagnosis.verdict import SHARED_STORE_HINT, Evidence, decide, part_played
from rankscope._launchers.torchrun.agent.memory import oom_kills
from rankscope._launchers.torchrun.agent.timeline import MAX_TRACED_NODES, Shape
from rankscope._launchers.torchrun.agent.workers import Teardown, WorkerView
from rankscope._launchers.torchrun.worker.collectives import read_counters


@pytest.mark.parametrize(
    ("text", "ending"),
    [
        ("RuntimeError: [gloo/transport/tcp/pair.cc:553] Connection closed by peer", "lost_peer"),
        (
            "DistBackendError: NCCL error: remote process exited or there was a network error",
            "lost_peer",
        ),
        (
            "ProcessGroupNCCL.cpp:1] Watchdog caught collective operation timeout: WorkNCCL",
            "timed_out",
        ),
        ("ConnectionResetError: Connection reset by peer", None),
        ("DistBackendError: NCCL error: unhandled cuda error", None),
    ],
)
def test_only_the_communication_librarys_errors_point_at_a_peer(text, ending):
    assert communication_ending(text) == ending


def failure(rank, host, time, message="x"):
    return Exit(rank, host, "failed", 1, time, "ValueError", message, "a.py:1")


def test_a_victim_is_not_blamed_even_if_its_clock_says_it_was_first():
    victim = Exit(0, "a", "lost_peer", 1, 0.0, "RuntimeError")
    verdict = decide(Evidence(0, [victim, failure(1, "b", 500.0)]))
    assert (verdict.culprit.rank, verdict.culprit.certain) == (1, True)
    assert part_played(victim, verdict) == "victim"


@pytest.mark.parametrize(
    ("second", "doubt"),
    [
        (failure(1, "a", 1.0, "y"), None),
        (failure(1, "b", 1.0, "y"), "the order is not certain"),
        (failure(1, "a", 1.0), "so did every other rank"),
    ],
)
def test_two_failures_are_ordered_only_where_the_evidence_allows(second, doubt):
    verdict = decide(Evidence(0, [second, failure(0, "a", 0.0)]))
    assert (verdict.culprit.rank, verdict.culprit.certain) == (0, doubt is None)
    assert (doubt or "a.py:1: x") in verdict.summary


def test_with_victims_alone_nobody_is_blamed_and_the_restart_bug_is_named():
    refused = Exit(0, "a", "lost_peer", 1, 0.0, "RuntimeError", "Gloo connectFullMesh failed")
    verdict = decide(Evidence(1, [refused, Exit(1, "a", "stopped", -15, 1.0)]))
    assert (verdict.culprit, verdict.hint) == (None, SHARED_STORE_HINT)
    assert "does not settle the culprit" in verdict.summary


@pytest.mark.parametrize(
    ("membership", "file"),
    [
        ("0::/job", "job/memory.events"),
        ("0::/outside", "memory.events"),
        ("4:memory:/job", "memory/job/memory.oom_control"),
    ],
)
def test_the_oom_counter_of_either_cgroup_version(tmp_path, membership, file):
    for path, text in (
        ("proc/self/cgroup", membership),
        (f"sys/fs/cgroup/{file}", "oom_kill_disable 0\noom_kill 2\n"),
    ):
        assert oom_kills(tmp_path) is None
        (tmp_path / path).parent.mkdir(parents=True)
        (tmp_path / path).write_text(text)
    assert oom_kills(tmp_path) == 2


@pytest.mark.parametrize(
    ("counted", "detail"), [(True, "SIGKILL (out of memory)"), (False, "SIGKILL")]
)
def test_out_of_memory_is_said_only_on_evidence(tmp_path, counted, detail):
    worker = WorkerView(0, 0, "a", str(tmp_path / "0"), NO_SPAN)
    ending, _ = worker.exit(-signal.SIGKILL, Teardown(0.0, False, out_of_memory=counted))
    assert ending.detail == detail


@pytest.mark.parametrize("nodes", [1, 8, 128, 312, 313, 1250, 12_500])
def test_an_attempts_spans_stay_near_ten_thousand_at_any_size(nodes):
    shapes = [Shape(0, node, nodes, 8 * nodes) for node in range(nodes)]
    spans = sum(6 * s.traces_node + 8 * (2 * s.traces_workers + s.span_quota) for s in shapes)
    assert min(nodes, MAX_TRACED_NODES) * 6 <= spans <= 10_000


def nccl_rank(rank, enqueued, started, completed):
    counters = {"enqueued": enqueued, "started": started, "completed": completed}
    standing = read_counters(
        "nccl", {"0": {f"last_{k}_collective": v for k, v in counters.items()}}
    )
    return RankState(rank, "a", waiting=standing.waiting, reached=standing.reached)


def test_under_nccl_hosts_that_ran_ahead_by_different_amounts_are_not_blamed():
    states = [nccl_rank(0, 19, -1, 10), nccl_rank(1, 12, -1, 10), nccl_rank(2, 10, -1, 10)]
    assert diagnose(states, 480).suspects == [2]


def test_under_nccl_a_stuck_device_is_found_with_timing_and_left_open_without():
    timed = [nccl_rank(0, 19, 11, 10), nccl_rank(1, 19, 10, 10), nccl_rank(2, 14, 11, 10)]
    assert diagnose(timed, 480).suspects == [1]
    untimed = [nccl_rank(0, 19, -1, 10), nccl_rank(1, 19, -1, 10), nccl_rank(2, 14, -1, 10)]
    assert diagnose(untimed, 480).verdict.culprit is None


def test_a_thousand_equal_stacks_are_one_group():
    states = [
        RankState(r, "a", waiting=r != 617, stack=["a" if r != 617 else "b"]) for r in range(1000)
    ]
    groups = diagnose(states, 480).groups
    assert [group["ranks"] for group in groups] == ["rank 617", "ranks 0-616, 618-999"]


def test_sampling_noise_alone_accuses_none_of_ten_thousand_ranks():
    draw = random.Random(0)

    def pace(rank, share):
        shares = [
            sum(draw.random() < share for _ in range(WINDOW_SAMPLES)) / WINDOW_SAMPLES
            for _ in range(3)
        ]
        return Pace(rank, "a", shares, 0.1, {})

    paces = [pace(rank, 0.4) for rank in range(10_000)]
    assert find_stragglers(paces) == []
    assert [found.rank for found in find_stragglers([*paces, pace(10_000, 0.1)])] == [10_000]


def test_a_node_that_is_cut_off_does_not_accuse_its_own_waiting_rank():
    verdict = diagnose([RankState(1, "b", waiting=True)], 480, world_size=2).verdict
    assert verdict.culprit is None and "no word from 1 rank" in verdict.summary


def test_peers_lost_to_a_scale_up_are_no_failure():
    exits = [Exit(0, "a", "stopped", -15, 0.0), Exit(1, "b", "lost_peer", 1, 0.1, "RuntimeError")]
    assert decide(Evidence(0, exits, frozenset({"rescaled"}))).status == "rescaled"


def test_an_abort_just_around_an_exception_does_not_take_the_blame():
    abort = Exit(0, "a", "failed", -signal.SIGABRT, 9.7)
    culprit = decide(Evidence(0, [abort, failure(1, "a", 10.0)])).culprit
    assert (culprit.rank, culprit.certain) == (1, False)

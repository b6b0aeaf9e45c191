"""Findings on evidence that no job on one CPU machine produces: NCCL's, and a cluster's."""

import json
import signal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankscope._diagnosis import detectors, exits, signatures
from rankscope._diagnosis.detectors.peer_lost import SHARED_STORE_HINT
from rankscope._diagnosis.exits import ObservedEnd, classify
from rankscope._diagnosis.verdict import blame_of, decide, diagnose
from rankscope._model import codec
from rankscope._model.codec import replace
from rankscope._model.evidence import Rank
from rankscope._model.parts import Parts
from rankscope._model.parts.collectives import Collectives
from rankscope._model.parts.errors import Error, Errors
from rankscope._model.parts.memory import Memory, MemorySample
from rankscope._model.parts.progress import StepCount
from rankscope._probes.flight_recorder import read_counters
from rankscope._supervisor.workers.printed import RecentOutput
from support.simulated import Recorder, ended, evidence, having, rank, three_dimensional

WORLD = {"0": [0, 1, 2]}


def first(ranks, **known):
    return next(iter(diagnose(evidence(ranks, **known))), None)


def verdict(ranks, **known):
    return decide(evidence(ranks, final=True, **known))


# Signatures


@pytest.mark.parametrize(
    ("text", "role", "category"),
    [
        (
            "RuntimeError: [gloo/transport/tcp/pair.cc:553] Connection closed by peer",
            "lost_peer",
            "unknown",
        ),
        (
            "DistBackendError: NCCL error: remote process exited or there was a network error",
            "lost_peer",
            "unknown",
        ),
        (
            "ncclSystemError: Last error: socketProgress: Connection closed by remote peer",
            "lost_peer",
            "unknown",
        ),
        ("[Rank 3] Watchdog caught collective operation timeout: WorkNCCL", "timed_out", "unknown"),
        ("NET/IB: Got completion from peer 10.0.0.2 with status=12", "lost_peer", "network"),
        ("NET/IB : mlx5_0:1 Got async fatal event", "cause", "network"),
        ("NCCL error: unhandled cuda error, Cuda failure 2 'out of memory'", "cause", "resource"),
        ("CUDA error: uncorrectable NVLink error detected", "either", "hardware"),
        ("OSError: [Errno 28] No space left on device", "cause", "resource"),
        ("cudaGetDeviceCount() ... Error 802: system not yet initialized", "cause", "hardware"),
        ("CUDA error: Invalid access of peer GPU memory over nvlink", "either", "hardware"),
        ("RuntimeError: CUDA driver error: out of memory", "cause", "resource"),
        ("RuntimeError: Triton Error [CUDA]: out of memory", "cause", "resource"),
        ("Triton Error [HIP]:  Code: 2, Messsage: out of memory", "cause", "resource"),
        ("RuntimeError: HIP error: out of memory", "cause", "resource"),
        ("NVRM: Xid (PCI:0000:01:00): 109, pid=7, name=python", "cause", "hardware"),
        ("dump signal due to a collective timeout from  rank 7 and", "lost_peer", "unknown"),
    ],
)
def test_an_errors_role_and_category(text, role, category):
    assert signatures.match(text)[1:3] == (role, category)


def test_common_words_point_at_a_peer_only_in_the_communication_librarys_mouth():
    assert signatures.match("ConnectionResetError: Connection reset by peer") is None


@pytest.mark.parametrize(
    "text",
    [
        "NCCL WARN NET/IB : mlx5_0:1 Got non-fatal async event : port error",
        "NCCL WARN NET/IB : mlx5_0:1 Got async event: port error",
        "NVRM: Xid (PCI:0000:01:00): 63, row remapper",
        "Received a dump signal due to a collective timeout from this local rank and we will try",
    ],
)
def test_texts_that_say_nothing_of_a_ranks_part(text):
    assert signatures.match(text) is None


@given(st.sampled_from(signatures.rows()), st.data())
def test_every_phrase_is_found_in_a_stream_of_lines(signature, data):
    phrase = data.draw(st.sampled_from(signature.phrases))
    line = f"{data.draw(st.text('abc '))} NCCL Xid (0): 79, {phrase}"
    noise = data.draw(st.lists(st.text("abc 0123")))
    assert [found for _, found in signatures.match_lines([*noise, line, *noise])] == [line]


def died_printing(*lines, code=-signal.SIGABRT):
    output = RecentOutput()
    output.add([*lines, *(f"frame #{n}: <unknown function>" for n in range(60))])
    alive = Rank(0, "a", printed=output.matches())
    return replace(alive, exit=classify(alive, ObservedEnd(code, 0.0)))


@pytest.mark.parametrize(
    ("error", "category"),
    [("uncorrectable ECC error encountered", "hardware"), ("an illegal memory access was", "code")],
)
def test_a_gpu_error_that_the_watchdog_wraps_leads_the_verdict(error, category):
    wrapped = f"  what():  [Rank 0] watchdog thread terminated with exception: CUDA error: {error}"
    [finding] = verdict([died_printing(wrapped), ended(1, "stopped", -15)]).findings
    assert (finding.ranks, finding.category, finding.certain) == ([0], category, True)
    assert finding.summary.endswith(f"SIGABRT: CUDA error: {error}")


def test_a_watchdogs_timeout_makes_a_victim_however_much_follows_it():
    assert (
        died_printing("[Rank 0] Watchdog caught collective operation timeout").ending == "timed_out"
    )


def test_the_origin_of_an_nccl_error_is_no_victim_for_dumping_its_recorder():
    origin = died_printing(
        "NCCL error: unhandled cuda error, NCCL version 2.27.5",
        "Received a dump signal due to a collective timeout from this local rank and we will try",
        "Terminating the process after attempting to dump debug info, due to collective timeout",
    )
    [finding] = verdict([origin, ended(1, "lost_peer", -6)]).findings
    assert finding.ranks == [0] and "unhandled cuda error" in finding.summary


def test_what_a_rank_printed_and_survived_is_no_cause():
    output = RecentOutput()
    output.add(["CUDA out of memory, retrying with a smaller batch"])
    output.forget_survived(margin_s=0)
    assert output.matches() == {}


@pytest.mark.parametrize("retries_ran_out", [True, False])
def test_a_port_that_went_down_is_suspected_only_if_peers_could_not_be_reached(retries_ran_out):
    said = "NET/IB: Got completion from peer" if retries_ran_out else "nccl: Connection reset"
    warned = died_printing("NCCL WARN NET/IB : Got async event : port error")
    down = replace(ended(1, "stopped", -15, host="b"), printed=warned.printed)
    [finding] = verdict([died_printing(said), down]).findings
    assert (finding.ranks, finding.certain) == ([1] * retries_ran_out, False)


# Crashes


def failure(number, host, time, message="x"):
    return ended(number, "failed", 1, time, "ValueError", message, host)


def test_a_victim_is_not_blamed_even_if_its_clock_says_it_was_first():
    victim = ended(0, "lost_peer", error="RuntimeError")
    found = verdict([victim, failure(1, "b", 500.0)])
    assert (found.culprit.rank, found.culprit.certain) == (1, True)
    assert blame_of(victim.exit, found) == "victim"


@pytest.mark.parametrize(("host", "doubt"), [("a", None), ("b", "the order is not certain")])
def test_two_failures_are_ordered_only_where_the_evidence_allows(host, doubt):
    found = verdict([failure(1, host, 1.0, "y"), failure(0, "a", 0.0)])
    assert (found.culprit.rank, found.culprit.certain) == (0, doubt is None)
    assert (doubt or "a.py:1: x") in found.summary


def test_ranks_that_fail_alike_but_for_their_numbers_blame_nobody():
    found = verdict([failure(n, "a", n, f"no file shard-{n}") for n in range(3)])
    assert (found.status, found.culprit, found.findings[0].kind) == (
        "failed",
        None,
        "common_failure",
    )


def test_with_victims_alone_nobody_is_blamed_and_the_restart_bug_is_named():
    refused = ended(0, "lost_peer", error="RuntimeError", message="Gloo connectFullMesh failed")
    found = verdict([refused, ended(1, "stopped", -15)], attempt=1)
    assert (found.culprit, found.hint) == (None, SHARED_STORE_HINT)
    assert "does not settle the culprit" in found.summary


@pytest.mark.parametrize(
    ("counted", "detail"), [(True, "SIGKILL (out of memory)"), (False, "SIGKILL")]
)
def test_out_of_memory_is_said_only_on_evidence(counted, detail):
    assert (
        exits.detail(classify(Rank(0, "a"), ObservedEnd(-9, 0.0, out_of_memory=counted))) == detail
    )


@pytest.mark.parametrize(("error", "blamed"), [("RuntimeError", True), ("KeyError", False)])
def test_a_full_disk_explains_a_cryptic_error_and_not_a_plain_one(error, blamed):
    failed = ended(0, "failed", error=error, message="unknown error 5")
    [finding] = verdict([replace(failed, shortages=[". is full"])]).findings
    assert (". is full" in finding.summary, finding.category == "resource") == (blamed, blamed)


@pytest.mark.parametrize("message", ["unexpected pos 64 vs 0", "basic_ios::clear: iostream error"])
def test_a_failed_write_is_put_down_to_space_with_no_shortage_in_sight(message):
    [finding] = verdict([ended(0, "failed", error="RuntimeError", message=message)]).findings
    assert "disk is full, or a quota or file size limit" in finding.summary
    assert finding.category == "resource"


def test_peers_lost_to_a_scale_up_are_no_failure():
    ranks = [ended(0, "stopped", -15), ended(1, "lost_peer", error="RuntimeError")]
    assert verdict(ranks, stop_reasons=frozenset({"rescaled"})).status == "rescaled"


def test_an_abort_just_around_an_exception_does_not_take_the_blame():
    culprit = verdict([ended(0, "failed", -signal.SIGABRT, 9.7), failure(1, "a", 10.0)]).culprit
    assert (culprit.rank, culprit.certain) == (1, False)


# NCCL, through a stand-in for its recorder


def queued(count, **options):
    recorder = Recorder(WORLD, **options).train()
    for _ in range(count):
        recorder.call(stage="queued")
    return recorder


def test_hosts_that_ran_ahead_by_different_amounts_are_not_blamed():
    finding = first([rank(0, queued(40)), rank(1, queued(2)), rank(2, queued(0))])
    assert (finding.kind, finding.ranks, finding.certain) == ("hang", [2], True)
    assert "ranks 0-1 wait in nccl:all_reduce #6" in finding.summary


def test_a_stuck_device_is_found_with_timing_and_left_open_without():
    def timed(stage):
        return Recorder(WORLD, timing=True).train().call(stage=stage).call(stage="queued")

    finding = first(
        [rank(0, timed("started")), rank(1, timed("queued")), rank(2, timed("started"))]
    )
    assert finding.ranks == [1] and "its GPU never reached" in finding.summary
    finding = first([rank(0, queued(9)), rank(1, queued(9)), rank(2, queued(4))])
    assert finding.ranks == [] and "TORCH_NCCL_ENABLE_TIMING" in finding.advice


def test_finished_batches_and_captured_sends_are_no_wait():
    recorder = Recorder(WORLD).train(50).batch().capture_send()
    assert read_counters("nccl", recorder.status).pending is False
    assert (recorder.part().pending, recorder.part().transfer_pending) == (False, False)
    # Its number is now below the last completed one.
    recorder = Recorder(WORLD).train(50).batch(stage="queued")
    assert read_counters("nccl", recorder.status).pending and recorder.part().transfer_pending


def test_a_rank_with_old_batches_is_still_the_one_that_did_not_arrive():
    ranks = [rank(n, Recorder(WORLD).train().batch()) for n in range(3)]
    ranks[:2] = [rank(n, Recorder(WORLD).train().batch().call(stage="queued")) for n in (0, 1)]
    assert first(ranks).ranks == [2]


@pytest.mark.parametrize("only_pending", [False, True])
def test_a_rank_still_in_a_collective_that_its_peers_have_completed_is_the_stuck_one(only_pending):
    def recorder(completed):
        made = Recorder(WORLD).train(completed)
        for _ in range(30 - completed):
            made.call(stage="queued")
        return made.keep_only_pending() if only_pending else made

    finding = first([rank(0, recorder(20)), rank(1, recorder(12)), rank(2, recorder(20))])
    assert (finding.kind, finding.ranks, finding.certain) == ("hang", [1], True)
    assert "still in nccl:all_reduce #13, which its peers have completed" in finding.summary


def test_the_root_of_a_reduction_is_not_left_behind_by_a_peer_that_has_sent_its_part():
    def reducing(stage):
        return Recorder(WORLD).train().call(op="reduce", stage=stage)

    ranks = [rank(0, reducing("queued")), rank(1, reducing("done")), rank(2, queued(0))]
    assert first(ranks).ranks == [2]


def test_a_send_stays_pending_though_a_later_one_to_another_peer_has_completed():
    sender = Recorder(WORLD).train().transfer("send", 2, stage="queued").transfer("send", 1)
    waiter = Recorder(WORLD, rank=1).train().transfer("recv", 0).transfer("recv", 0, stage="queued")
    finding = first([rank(0, sender), rank(1, waiter), rank(2, queued(0))])
    assert finding.ranks == [2] and "rank 0 waits in send to rank 2" in finding.summary


def test_a_collective_stays_pending_though_a_send_with_its_number_has_completed():
    recorder = Recorder(WORLD).train(2).transfer("send", 1).transfer("send", 1)
    recorder.call(stage="queued").transfer("send", 1)
    assert recorder.status["0"]["last_completed_collective"] == 3
    assert recorder.part().oldest == ("nccl:0:0", 3)


def test_a_receive_that_was_posted_ahead_does_not_hide_the_wait_behind_it():
    groups = {"tp": [0, 1], "pp": [0, 2]}
    ahead = Recorder(groups).train(5, ["tp"]).transfer("recv", 2, "pp", "queued")
    stage = Recorder(groups, rank=2).transfer("recv", 0, "pp", "queued")
    stuck = Recorder(groups, rank=1).train(5, ["tp"])
    finding = first([rank(0, ahead.call("tp", stage="queued")), rank(1, stuck), rank(2, stage)])
    assert (finding.kind, finding.ranks) == ("hang", [1])


def test_a_send_and_its_receive_that_both_wait_are_no_deadlock():
    pair = {"0": [0, 1]}
    sender = Recorder(pair).transfer("send", 1, stage="queued")
    receiver = Recorder(pair, rank=1).transfer("recv", 0, stage="queued")
    finding = first([rank(0, sender), rank(1, receiver)])
    assert (finding.kind, finding.ranks) == ("hang", []) and "network" in finding.advice


@pytest.mark.parametrize("waits_in", ["call", ""])
def test_a_backend_with_no_recorder_is_named_in_the_verdict(waits_in):
    part = Collectives(unrecorded="nccl2")
    finding = first([rank(n, waits_in=waits_in * bool(n), parts=[part]) for n in range(3)])
    assert not finding.certain and "the nccl2 backend has no flight recorder" in finding.summary


def test_counters_that_blocking_wait_has_frozen_say_nothing():
    frozen = {f"last_{stage}_collective": -1 for stage in ("enqueued", "started", "completed")}
    assert read_counters("nccl", {"0": frozen}).pending is None


@pytest.mark.parametrize(
    ("odd", "words"),
    [
        (
            {"op": "broadcast", "line": 99},
            "entered collective #6 alone, with broadcast on [8] Float at train.py:99",
        ),
        ({"op": "all_reduce_barrier", "line": 99}, "seems to have skipped collective #6"),
        ({"size": 9}, "gave 9 elements"),
    ],
)
def test_a_mismatch_is_reported_within_seconds_whatever_the_timeout(odd, words):
    ranks = [rank(n, queued(3), idle_s=4) for n in (0, 2)]
    ranks.append(rank(1, Recorder(WORLD).train().call(stage="queued", **odd), idle_s=4))
    finding = first(ranks)
    assert (finding.kind, finding.ranks, finding.certain) == ("collective_mismatch", [1], True)
    assert words in finding.summary


def test_all_to_all_may_have_unequal_sizes():
    ranks = [
        rank(n, Recorder(WORLD).train().call(op="all_to_all", size=n, stage="queued"), 9)
        for n in range(3)
    ]
    assert first(ranks) is None


def test_a_circle_on_nccl_is_not_proven_so_it_waits_for_the_timeout():
    def ranks(idle_s):
        groups, found = {"a": [0, 1], "b": [0, 1]}, []
        for number, order in enumerate(("ab", "ba")):
            recorder = Recorder(groups).train(5, "ab")
            for group in order:
                recorder.call(group, line=10 + "ab".index(group), stage="queued")
            found.append(rank(number, recorder, idle_s))
        return found

    assert first(ranks(30)) is None
    finding = first(ranks(500))
    assert (finding.ranks, finding.certain) == ([1], False) and "deadlock" in finding.summary


@pytest.mark.parametrize("stuck", [0, 177, 319])
def test_in_three_dimensions_the_root_is_found_and_each_group_is_named(stuck):
    finding = first(three_dimensional(320, stuck))
    assert (finding.ranks, finding.certain) == ([stuck], True)
    assert "nccl:all_reduce #13 of group tp" in finding.summary
    assert any("of group dp" in row.operation for row in finding.details.waits)


# Stalls


def test_a_thousand_equal_stacks_are_one_group():
    ranks = [rank(n, waits_in="call" * (n != 617), at=f"a.py:{int(n == 617)}") for n in range(1000)]
    groups = first(ranks).details.stacks
    assert [group.ranks for group in groups] == ["rank 617", "ranks 0-616, 618-999"]


def test_a_node_that_is_cut_off_does_not_accuse_its_own_waiting_rank():
    finding = first([rank(1, queued(1))], world_size=3)
    assert finding.ranks == [] and "no word from 2 ranks" in finding.summary


def test_waiting_for_a_rank_that_is_busy_is_no_hang():
    assert first([rank(0, queued(0), idle_s=0), rank(1, queued(1)), rank(2, queued(1))]) is None


def test_a_rank_that_is_not_observed_is_not_idle():
    assert first([rank(0), replace(rank(1), condition="unobserved")]) is None
    assert first([rank(0), rank(1)]).kind == "hang"


def test_a_job_whose_every_rank_is_stopped_is_suspended_and_not_hung():
    stopped = [replace(rank(n), condition="stopped") for n in range(2)]
    assert first(stopped) is None
    assert first([*stopped, rank(2, waits_in="call")]).ranks == [0, 1]


def pausing(idle_s=25, longest=0.5, **stack):
    slow = rank(2, queued(0), idle_s, longest_pause_s=longest)
    slow = having(slow, replace(slow.stack, **stack))
    return [rank(0, queued(1), idle_s), rank(1, queued(1), idle_s), slow]


def test_a_pause_beyond_the_jobs_rhythm_gives_a_warning_with_the_line():
    finding = first(pausing())
    assert (finding.kind, finding.severity, finding.ranks) == ("long_pause", "warning", [2])
    assert "train.py:50" in finding.summary and not finding.certain


@pytest.mark.parametrize(
    "excuse",
    [
        {"idle_s": 15},
        {"longest": 10},
        {"cpu_share": 0.9},
        {"frames": ["train.py:3 in save_checkpoint"]},
        {"frames": ["train.py:3 in evaluate"]},
        {"frames": ["torch/_inductor/async_compile.py:3 in wait"]},
    ],
)
def test_work_and_pauses_that_the_job_has_had_before_give_none(excuse):
    assert first(pausing(**excuse)) is None


# Memory


@pytest.mark.parametrize(
    ("mebibytes", "free", "warns"),
    [
        ([300, 500, 700, 900, 1100], 4000, True),
        ([300, 500, 700, 900, 1100], 4_000_000, False),
        ([300, 500, 900, 900, 900, 900], 4000, False),
        ([300, 301, 302, 1100, 1101], 4000, False),
        ([300, 310, 320, 330, 340], 4000, False),
    ],
    ids=["a leak", "far from the limit", "a cache that has filled", "one leap", "slight"],
)
def test_memory_is_a_finding_only_if_it_grows_steadily_toward_the_limit(mebibytes, free, warns):
    window = [MemorySample(second, size * 2**20) for second, size in enumerate(mebibytes)]
    memory = Memory(window[-1].used, 800 * 2**20, windows=[window], shared=True)
    memory.free, memory.limit = free * 2**20, (free + 1100) * 2**20
    finding = first([Rank(3, "a", parts=Parts([memory]))])
    assert (finding is not None) == warns
    assert not warns or (finding.ranks == [3] and "in 20 s" in finding.summary)


def out_of_memory(number=0, **memory):
    failed = ended(number, "failed", error="OSError", message="[Errno 12] Cannot allocate memory")
    return having(failed, Memory(peak=1100 * 2**20, **memory))


LEAK = [
    MemorySample(second, size * 2**20)
    for second, size in enumerate([300, 500, 700, 900, 1100, 200])
]


@pytest.mark.parametrize(
    ("memory", "begins", "advice"),
    [
        ({"windows": [LEAK]}, "the memory of rank 0 on host a grew by", "keeps every batch"),
        ({"children": 900 * 2**20}, "rank 0 on host a raised", "fewer loader workers"),
        ({}, "rank 0 on host a raised", "Use less"),
    ],
)
def test_advice_on_a_lack_of_memory_fits_the_job(memory, begins, advice):
    [finding] = verdict([out_of_memory(**memory)]).findings
    assert finding.summary.startswith(begins) and advice in finding.advice
    assert ("loader" in finding.advice) == ("children" in memory)


def test_a_warning_of_growth_outlasts_a_pause_in_it_near_the_limit():
    memory = Memory(LEAK[4].used, windows=[LEAK[:5]], free=2**28, limit=2**31, shared=True)
    warning = first([Rank(0, "a", parts=Parts([memory]))])
    paused = Rank(
        0, "a", parts=Parts([replace(memory, windows=[[*LEAK[:5], MemorySample(5, LEAK[4].used)]])])
    )
    assert first([paused], open_findings=[warning]) == warning
    assert first([Rank(0, "a")], open_findings=[warning]) is None


# Errors that were caught


def finished(number, error=None, time=0.0):
    caught = error and Errors([replace(Error("handled", "RuntimeError", "", time), **error)])
    return having(ended(number, "finished", 0, time), StepCount(20), caught)


LOST = {"message": "gloo: Connection closed by peer", "interrupted": True}


@pytest.mark.parametrize(
    "error",
    [None, {"type": "KeyError", "interrupted": False}, {"type": "KeyError", "expected": True}],
    ids=["never seen", "caught inside the loop", "caught by name"],
)
def test_ranks_that_catch_a_lost_connection_point_at_the_one_that_left(error):
    [finding] = verdict([finished(0, LOST), finished(1, error, 9.0), finished(2, LOST)]).findings
    assert (finding.ranks, finding.severity) == ([1], "warning")


@pytest.mark.parametrize(("message", "warns"), [("", False), ("CUDA out of memory", True)])
def test_an_exception_that_ends_training_as_planned_is_no_fault(message, warns):
    error = {"type": "Done", "message": message, "interrupted": True, "expected": True}
    assert bool(verdict([finished(0, error), finished(1, error)]).findings) == warns


# The frame


@pytest.mark.swallows("the .* detector failed: ZeroDivisionError")
def test_a_detector_that_fails_costs_only_itself(monkeypatch, caplog):
    monkeypatch.setattr(detectors, "CAUSES", [lambda evidence: 1 / 0, *detectors.CAUSES])
    assert first([rank(0, queued(1)), rank(1, queued(1)), rank(2, queued(0))]).ranks == [2]
    assert "detector failed: ZeroDivisionError" in caplog.text


def test_evidence_survives_json_and_keys_from_a_later_version():
    ranks = three_dimensional(160, 9)
    later = [json.loads(codec.to_json(each)) | {"new": 1} for each in ranks]
    assert first([codec.from_plain(Rank, each) for each in later]) == first(ranks)


def test_without_records_the_rank_that_aborts_on_unequal_tensors_is_not_blamed():
    aborted = ended(0, "failed", -6, message="op.preamble.length <= op.nbytes. 22 vs 10")
    verdict = decide(evidence([aborted, ended(1, "stopped", -15)], final=True))
    assert (verdict.status, verdict.culprit) == ("failed", None) and "unequal" in verdict.summary

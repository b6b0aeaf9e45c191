"""`explain` on logs: who said a line, what happened, and what is only noise."""

import gzip
import lzma
import re

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from rankscope._explain import Unreadable
from support import corpus
from support.explained import explained
from support.logs import (
    CRASH,
    labelled,
    lost_peer,
    out_of_memory,
    raised,
    steps,
    timed_out,
    told_of_timeout,
    torchrun_ends,
    traceback,
)
from support.tokens import tokens


def cause(content=None, **files):
    return explained(content, **files).attempts[-1].verdict.cause


def blamed(content=None, **files):
    found = cause(content, **files)
    return found.kind, found.ranks, found.certain


# Real output


@pytest.mark.parametrize(
    "run", corpus.stored_logs(), ids=lambda run: f"{run['launcher']} {run['case']}"
)
def test_the_output_of_our_own_jobs_run_bare_gives_no_wrong_name_and_no_false_alarm(run):
    grade, said = corpus.grade_log(run)
    assert grade == run["grade"] and grade not in ("wrong and certain", "false alarm"), said


# Who said it


def test_the_first_error_is_told_from_those_that_follow_and_is_cited():
    found = cause(CRASH)
    assert (found.kind, found.ranks, found.certain) == ("exception", [2], True)
    assert "ValueError at train.py:41: bad sample" in found.summary
    lines = CRASH.split("\n")
    assert [lines[each.line - 1] for each in found.citations] == [
        '[rank2]:   File "/job/train.py", line 41, in step',
        "[rank2]: ValueError: bad sample",
    ]


@pytest.mark.parametrize(
    "label",
    [
        "  0: ",
        "gpu-7: ",
        "[1,0]<stderr>:",
        "2026-03-01T12:00:00.123456789Z ",
        "2026-03-01T12:00:00.123456789Z stderr F ",
        "[pod/trainer-0/main] ",
        "trainer-1  | ",
        "\x1b[36m(RayTrainWorker pid=5, ip=10.0.0.1)\x1b[0m ",
        "    ",
        "> ",
        "2026-03-01T12:00:00Z 3: gpu-7: ",
        "[some other collector's label] ",
    ],
)
def test_a_label_on_every_line_changes_nothing(label):
    assert blamed(labelled(CRASH, label)) == blamed(CRASH)


@pytest.mark.parametrize(
    "saved",
    [
        CRASH.replace("\n", "\r\n").encode(),
        CRASH.encode("utf-8-sig"),
        gzip.compress(CRASH.encode()),
        lzma.compress(CRASH.encode()),
        b"\xff\xc3 caf\xe9\n" + CRASH.encode(),
        b"\0" * 5000 + CRASH.encode(),
        CRASH.replace(
            "[rank2]: Traceback", " 7%|# | 7/99 [\r 8%|# | 8/99 [[rank2]: Traceback"
        ).encode(),
        CRASH[CRASH.index('[rank2]:   File "/job/train.py", line 41') :].encode(),
        CRASH[: CRASH.index("W0301")].encode(),
        ("x" * 3_000_000 + "\n" + steps(1, 90_000) + CRASH + "noise\n" * 200).encode(),
    ],
    ids=["crlf", "bom", "gzip", "xz", "bytes", "nul", "bar", "start-cut", "end-cut", "long"],
)
def test_however_the_log_was_saved_the_verdict_is_the_same(saved):
    assert blamed(saved) == blamed(CRASH)


def test_an_error_deep_inside_a_long_log_is_found_on_its_line():
    before = steps(1, 60_000)
    found = cause(before + raised(1) + "closing\n" * 60_000 + torchrun_ends(1, closed=1))
    assert found.ranks == [1] and 60_006 in [each.line for each in found.citations]


def test_a_cut_archive_is_read_as_far_as_it_goes():
    found = explained(gzip.compress((CRASH + steps(1, 3) * 99).encode())[:-12])
    assert found.findings[0].ranks == [2] and "is missing" in found.notes[0]


def test_a_local_rank_is_placed_by_its_nodes_summary():
    log = traceback("KeyError: 1", "1: [default1]:") + labelled(
        torchrun_ends(8, 1, 3, 0, "b"), "1: "
    )
    assert blamed(log)[:2] == ("exception", [9])


@pytest.mark.parametrize("label", ["3: ", "[1,3]<stderr>:"])
def test_a_task_is_a_rank_unless_it_is_a_launcher(label):
    assert blamed(traceback("KeyError: 1", label))[1] == [3]
    under_torchrun = traceback("KeyError: 1") + torchrun_ends(25, 1, 7, 1)
    assert blamed(labelled(under_torchrun, label))[1] == [25]


def test_a_file_for_each_rank():
    lost = "RuntimeError: gloo: Connection reset by peer"
    files = {f"rank_{n}.log": traceback("KeyError: 1" if n == 2 else lost) for n in range(4)}
    assert blamed(**files) == ("exception", [2], True)
    in_folders = {f"run__attempt_0__{n}__stderr.log": text for n, text in enumerate(files.values())}
    assert blamed(**in_folders)[1] == [2]


def test_a_rank_in_the_name_of_a_lone_file_means_nothing():
    assert cause(**{"rank0_failed.log": traceback("KeyError: 1")}).ranks == []


def test_an_error_with_no_label_among_victims_is_not_given_to_the_rank_that_torchrun_blames():
    log = traceback("RuntimeError: gloo: Connection reset") + traceback("KeyError: 1")
    found = explained(log + torchrun_ends(0, closed=2))
    assert found.findings[0].ranks == [] and "KeyError" in found.headlines[0]
    assert "--tee" in found.notes[0]


def test_tracebacks_that_are_mixed_line_by_line_are_told_apart():
    lines = zip(lost_peer(0).splitlines(True), raised(1).splitlines(True), strict=True)
    assert blamed("".join(a + b for a, b in lines)) == ("exception", [1], True)


def test_a_chain_is_one_error_and_its_first_link_counts():
    link = (
        "[rank1]: \n[rank1]: During handling of the above exception, another exception occurred:\n"
    )
    found = cause(lost_peer(0) + raised(1, "OSError: unreadable") + link + lost_peer(1))
    assert found.ranks == [1] and "OSError" in found.summary


def test_a_loader_workers_error_is_that_of_its_rank():
    inner = traceback("KeyError: 'label'", file="data.py").replace(
        "Traceback", "Original Traceback"
    )
    found = cause(raised(1, f"KeyError: Caught KeyError in DataLoader worker process 0.\n{inner}"))
    assert found.ranks == [1] and re.search("data.py:41.*'label'", found.summary)


def test_a_spawned_process_is_named():
    parent = traceback("torch.multiprocessing.spawn.ProcessRaisedException: ")
    child = "\n-- Process 1 terminated with the following error:\n" + traceback("KeyError: 1")
    assert blamed(parent + child)[:2] == ("exception", [1])


@pytest.mark.parametrize("between", ["", "Setting OMP_NUM_THREADS to 1\n", steps(1, 9)])
def test_each_attempt_in_a_file_has_its_own_verdict(between):
    first = raised(1) + torchrun_ends(1, closed=1, has_summary=False)
    found = explained(first + between + raised(1, "KeyError: 2") + torchrun_ends(1, closed=1))
    said = [(each.attempt, re.search(r"\w+Error", each.summary)[0]) for each in found.findings]
    assert said == [(0, "ValueError"), (1, "KeyError")]


def test_two_jobs_in_a_folder_are_not_mixed():
    found = explained(**{"slurm-7.out": CRASH, "slurm-9.out": steps(1, 9)})
    assert [each.verdict.status for each in found.attempts] == ["failed", "unknown"]


# What happened


@pytest.mark.parametrize(
    "harmless",
    [
        "ERROR:root:cannot import a logger\n" + traceback("ImportError: no") + steps(1, 9),
        traceback("OSError: retrying") + steps(1, 9),
        steps(1, 9) + "--- Logging error ---\n" + traceback("TypeError: no"),
        steps(1, 9) + "Exception ignored in: <function f>\n" + traceback("OSError: closed"),
        steps(1, 9) + "Exception in thread uploader:\n" + traceback("OSError: closed"),
        "CUDA out of memory, trying a smaller batch\n" + steps(1, 9),
        steps(1, 3) + steps(4, 4, "nan") + steps(5, 9),
    ],
)
def test_errors_that_the_job_survived_are_no_failure_and_no_cause(harmless):
    found = explained(harmless)
    assert (found.status, found.findings) == ("unknown", [])
    assert cause(harmless + torchrun_ends(1, -11, 1)).summary.endswith("killed by SIGSEGV")


def test_the_one_rank_that_reports_no_timeout_is_suspected():
    log = "world_size: 4\n" + "".join(map(timed_out, (0, 1, 2))) + raised(1, "OSError: no file")
    assert blamed(log) == ("hang", [3], False)


def test_silence_says_nothing_where_most_ranks_were_killed_before_they_could_report():
    found = explained("world_size: 64\n" + timed_out(5) + timed_out(9) + torchrun_ends(5, -6, 7))
    assert found.findings[0].ranks == [] and "TORCH_NCCL_DUMP_ON_TIMEOUT" in found.notes[0]


def test_the_log_of_one_rank_that_waited_does_not_blame_that_rank():
    assert blamed(timed_out(0)) == ("hang", [], False)


def test_counters_show_the_rank_that_never_enqueued():
    log = timed_out(1) + told_of_timeout(0, 52, 49) + told_of_timeout(2, 49, 49)
    assert blamed(log) == ("hang", [2], True)


@pytest.mark.parametrize("odd", [{"size": 9}, {"op": "BROADCAST"}])
def test_sizes_and_operations_show_the_rank_that_is_out_of_step(odd):
    log = timed_out(0) + timed_out(1, **odd) + timed_out(2) + timed_out(3)
    assert blamed(log) == ("collective_mismatch", [1], True)


def test_a_rank_within_a_group_is_not_taken_for_a_global_one():
    pairs = {0: 0, 1: 1, 3: 1}
    log = "".join(
        timed_out(n, group=f"2 PG GUID {n // 2 + 5}", group_rank=at) for n, at in pairs.items()
    )
    assert blamed(log) == ("hang", [2], False)


def test_where_every_rank_timed_out_alike_none_is_blamed():
    found = cause("".join(map(timed_out, range(4))))
    assert found.ranks == [] and "network" in found.advice


SLURM = "slurmstepd: error: *** JOB 7 ON a CANCELLED AT 2026-03-01T12:00:00 {}***\n"


@pytest.mark.parametrize(
    ("last_words", "status", "kind", "ranks", "said"),
    [
        (SLURM.format("DUE TO TIME LIMIT "), "cancelled", "stopped", [], "time limit"),
        (SLURM.format("DUE TO PREEMPTION ") + lost_peer(1), "cancelled", "stopped", [], "preempted"),
        (raised(1) + SLURM.format(""), "failed", "exception", [1], "bad sample"),
        ("=>> PBS: job killed: walltime 61 exceeded limit 60\n", "cancelled", "stopped", [], "time limit"),
        ("Received 10 death signal, shutting down\n", "cancelled", "stopped", [], "SIGUSR1"),
        ("srun: error: Node failure on gpu-7\n" + SLURM.format("DUE TO NODE FAILURE, SEE LOG "), "failed", "node_lost", [], "gpu-7"),
        ("srun: error: b: task 3: Out Of Memory\n", "failed", "signal", [3], "out of memory"),
        (torchrun_ends(1, -9) + "Detected 1 oom_kill event\n", "failed", "signal", [1], "out of memory"),
        ("Out of memory: Killed process 5 (python)\n", "failed", "signal", [], "out of memory"),
        ("mpirun noticed that process rank 2 with PID 0 on node b exited on signal 11\n", "failed", "signal", [2], "SIGSEGV"),
        ("['py', '--local_rank=7'] exits with return code = -9\n", "failed", "signal", [], "SIGKILL"),
        ("NVRM: Xid (PCI:0:1): 79, fell\n" + raised(1, "RuntimeError: CUDA error: unknown"), "failed", "exception", [1], "Xid"),
        ("train.py: error: unrecognized arguments: -x\n" + torchrun_ends(0, 2), "failed", "exit", [0], "unrecognized"),
        (raised(1, "RuntimeError: CUDA error: invalid device ordinal"), "failed", "setup", [1], "ordinal"),
        (steps(21, 25, "nan") + raised(1), "failed", "exception", [1], "nan at step 21"),
    ],
)  # fmt: skip
def test_last_words(last_words, status, kind, ranks, said):
    found = explained(("" if kind == "setup" else steps(1, 20)) + last_words)
    first = found.findings[0]
    assert (found.status, first.kind, first.ranks) == (status, kind, ranks)
    assert said in first.summary and first.citations


@pytest.mark.parametrize(
    ("figures", "why", "advice"),
    [
        ((2, 1, 76, 1, "this process has 79.00 GiB memory in use."), "own tensors", "smaller batch"),
        ((9, 2, 50, 26, "Process 7 has 78.00 GiB memory in use."), "fragmented", "expandable_segments"),
        ((1, 0.5, 8, 0.1, "Process 7 has 70.00 GiB in use. Process 9 has 9.50 GiB in use."), "other processes", "nvidia-smi"),
        ((400, 70, 8, 0.1, ""), "one allocation", "shapes"),
    ],
)  # fmt: skip
def test_a_lack_of_gpu_memory_is_explained(figures, why, advice):
    found = cause(raised(0, out_of_memory(*figures)))
    assert why in found.summary and advice in found.advice


def test_the_part_of_a_long_error_that_names_the_parameter_is_kept():
    error = f"RuntimeError: Expected to mark a variable ready only once. {'Words. ' * 200}\n"
    error += "Parameter at index 3 with name head.weight has been marked as ready twice. More."
    assert "head.weight" in cause(raised(0, error)).summary


def test_a_secret_is_in_no_part_of_the_answer():
    token = tokens()["GitHub"]
    found = explained(raised(0, f"OSError: {'x ' * 140}{token} refused"))
    assert token[:12] not in repr(
        (found.headlines, [each.public_fields() for each in found.findings])
    )


# Input that is no log


@pytest.mark.parametrize(
    ("content", "said"),
    [(b"", "empty"), (bytes(range(256)) * 9, "binary"), (CRASH.encode("utf-16"), "UTF-16")],
)
def test_a_file_that_is_no_log_gets_a_message(content, said):
    with pytest.raises(Unreadable, match=said):
        explained(content)


def test_an_unrelated_text_is_not_taken_for_a_job():
    found = explained("Dear all,\nthe meeting is at 12: bring lunch.\n")
    assert found.status == "unknown" and "nothing here is recognized" in found.headlines[0]


LINES = (CRASH + timed_out(1) + told_of_timeout(0, 4, 3) + SLURM.format("")).splitlines()


@seed(0)
@settings(max_examples=300, deadline=None)
@given(
    st.lists(st.tuples(st.sampled_from(LINES), st.integers(0, 90), st.text(max_size=8)), min_size=1)
)
def test_no_mixture_of_broken_lines_raises(pieces):
    text = "x\n" + "".join(f"{line[:at]}{noise}{line[at:]}\n" for line, at, noise in pieces)
    try:
        found = explained(text)
    except Unreadable as refusal:
        assert "binary" in str(refusal)
    else:
        assert found.status in ("failed", "cancelled", "unknown")
        assert all(rank >= 0 for each in found.findings for rank in each.ranks)

"""One real job for each kind of hang and straggler. `make faults` runs many of each."""

import os
import re
import signal

import psutil
import pytest

from support import cli, until
from support.jobs import FAULTY, outcomes

# Long enough that a loaded machine does not look hung while the job starts.
WATCHFUL = {"RANKSCOPE_HANG_TIMEOUT": 4}


def hang_of(job):
    """The first hang that is reported once the fault has struck."""
    until(lambda: any("about to" in each.stdout for each in job.agents))
    return until(lambda: next((h for h in job.report()["hangs"] if not h["resumed"]), None))


@pytest.mark.parametrize(
    "fault",
    [
        "sleep",
        pytest.param("spin", marks=pytest.mark.slow),
        pytest.param("skip", marks=pytest.mark.slow),
    ],
)
def test_a_hang_names_its_rank_and_line_and_nothing_is_killed(job, fault):
    agent = job.node(FAULTY, f"--fault={fault}", "--rank=1", workers=2, **WATCHFUL)
    hang = hang_of(job)
    suspect, waiter = hang["groups"]
    assert (hang["rank"], suspect["ranks"], waiter["ranks"]) == (1, "rank 1", "rank 0")
    assert re.fullmatch(r"gloo:all_reduce #\d+", waiter["last_collective"]) and waiter["waiting"]
    assert ("in barrier" if fault == "skip" else "in misbehave") in suspect["stack"]
    assert (suspect["condition"] == "unresponsive") == (fault == "spin")
    assert f"rankscope: {hang['summary']}" in agent.stderr
    assert "Stack of rank 1" in cli("report", agent.journal).stdout
    assert outcomes(job.report()) == ["running", ("running",)]
    agent.process.terminate()  # Even the rank that holds the GIL must then go.
    assert agent.wait() == 1 and "Unable to shutdown" not in agent.stderr
    assert outcomes(job.report()) == ["cancelled", ("cancelled", 1, "hang")]


@pytest.mark.compat
@pytest.mark.slow
def test_a_stopped_rank_on_another_node_is_named_and_so_is_its_recovery(job):
    arguments = [FAULTY, "--fault=SIGSTOP", "--rank=2"]
    first = job.node(*arguments, nodes="2", workers=2, static=True, **WATCHFUL)
    second = job.node(*arguments, nodes="2", workers=1, static=True, **WATCHFUL)
    hang = hang_of(job)
    assert hang["rank"] == 2 and "stopped by a signal" in hang["summary"]
    assert [group["ranks"] for group in hang["groups"]] == ["rank 2", "ranks 0-1"]
    os.kill(int(re.search(r"pid (\d+)", second.stdout)[1]), signal.SIGCONT)
    assert (first.wait(), second.wait()) == (0, 0)
    report = job.report()
    assert outcomes(report) == ["succeeded", ("succeeded",)]
    assert report["hangs"][-1]["resumed"] and "progress resumed after" in first.stderr


def test_death_by_collective_timeout_is_the_fault_of_the_rank_that_hung(job):
    agent = job.node(FAULTY, "--fault=sleep", "--rank=1", "--timeout=6")
    assert agent.wait() == 1
    assert outcomes(job.report()) == ["failed", ("failed", 1, "hang")]
    ended = job.telemetry().events("rankscope.worker.exit")
    assert [log.attributes["worker.verdict"] for log in ended] == ["victim", "culprit"]


@pytest.mark.slow
def test_without_the_flight_recorder_the_verdict_rests_on_stacks_and_says_so(job):
    job.node(FAULTY, "--fault=sleep", "--rank=0", TORCH_FR_BUFFER_SIZE=0, **WATCHFUL)
    hang = hang_of(job)
    assert hang["rank"] == 0 and "verdict is weaker" in hang["summary"]


SLOW = ["--ddp", "--prof", "--steps=1000000", "--slowdown=1", "--load-s=0.02", "--compute-s=0.02"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "options", "nodes"),
    [("load", [], 1), ("compute", ["--batch-norm", "--accumulate=2"], 2)],
)
def test_a_straggler_is_named_with_its_slow_function(job, function, options, nodes):
    arguments = [FAULTY, f"--fault=slow-{function}", "--rank=1", *SLOW, *options]
    agents = [
        job.node(*arguments, nodes=nodes, workers=2 // nodes, static=True) for _ in range(nodes)
    ]
    agents[0].wait_for("late each step")
    [straggler] = job.report()["stragglers"]
    assert (straggler["rank"], straggler["function"]) == (1, function) and straggler["lag_s"] > 0
    assert "straggler: rank 1" in cli("report", *job.journals).stdout

    def lags():
        return {
            p.all["job.rank"]: p.value for p in job.telemetry().latest("rankscope.collective.lag")
        }

    until(lambda: (found := lags()).get(1, 0) > found.get(0, 1))


@pytest.mark.slow
def test_pauses_that_add_up_to_the_timeout_are_no_hang_and_one_that_outlasts_it_is(job):
    pauses = ["--checkpoint-s=2", "--checkpoint-every=20", "--load-s=0.03", "--compute-s=0.03"]
    fault = ["--fault=sleep", "--at=110", "--steps=200"]
    agent = job.node(FAULTY, "--ddp", *pauses, *fault, RANKSCOPE_HANG_TIMEOUT=7)
    hang, report = hang_of(job), job.report()
    struck = float(re.search(r"about to sleep at ([\d.]+)", agent.stdout)[1])
    assert [(f["kind"], f["ranks"]) for f in report["findings"]] == [("hang", [1])]
    assert hang["at"] > struck and len(job.telemetry().latest("rankscope.collective.lag")) == 2


@pytest.mark.slow
def test_a_node_keeps_watching_when_the_stores_host_stops_answering(job):
    """A stopped agent is like a host that has lost power: its connections stay open and mute."""
    arguments = (FAULTY, f"--until={job.folder}/never")
    first, second = (job.node(*arguments, nodes="2", static=True, **WATCHFUL) for _ in range(2))
    first.wait_for("is training", 2), second.wait_for("is training", 2)
    host = psutil.Process(first.process.pid)
    for process in (host, *host.children()):
        process.suspend()
    second.wait_for("with no word from 2 ranks")
    assert "rankscope: no progress for" in second.stderr


@pytest.mark.slow
def test_stopping_a_stuck_agent_after_the_job_has_failed_does_not_make_it_cancelled(job):
    arguments = (FAULTY, "--fault=sleep", "--rank=1", "--timeout=6")
    first = job.node(*arguments, nodes="2", static=True)
    stuck = job.node("--monitor-interval=3600", *arguments, nodes="2", workers=1, static=True)
    assert first.wait() == 1
    worker = psutil.Process(int(re.search(r"pid (\d+)", stuck.stdout)[1]))
    until(lambda: worker.status() == "zombie")
    stuck.process.terminate()
    assert stuck.wait() == 1 and "SignalException" in stuck.stderr
    assert outcomes(job.report()) == ["failed", ("failed", 1, "hang")]

"""`rankscope profile` on real jobs."""

import json
import re
import signal
import subprocess

import pytest

from rankscope._report.operators import summarize
from support import BIN, ROOT, cli, environment, quick_among, until
from support.jobs import RANKSCOPE_RUN, fresh_job

PROFILED = ROOT / "tests/support/profiled_job.py"
LAUNCHERS = {"run": RANKSCOPE_RUN, "exec": (BIN / "rankscope", "exec", BIN / "torchrun")}
TOKEN = "hf_" + "aB3" * 12
CASES = [(layout, how) for layout in ("ddp", "fsdp", "compiled") for how in LAUNCHERS]


def profile(agent, *options, check=True):
    output = agent.journal.parent / "traces"
    return cli("profile", agent.journal, "--output", output, *options, check=check)


def stop(agent):
    (agent.journal.parent / "stop").touch()
    return sorted(agent.printed(), key=lambda each: each["rank"])


@pytest.mark.parametrize(("layout", "how"), quick_among(CASES, ("ddp", "run")))
def test_ranks_are_profiled_side_by_side_and_their_weights_stay_the_same(job, layout, how):
    agent = job.node(PROFILED, layout, launcher=LAUNCHERS[how], HF_TOKEN=TOKEN, BACKEND="inductor")
    agent.wait_for("training", count=2, timeout=300)
    shown = profile(agent, "--steps", 4).stdout
    assert re.search(r"rank 0 +rank 1 +calls +shapes", shown) and "4 steps from step" in shown
    assert re.search(r"\w+:\w*:?\w+ .* \[\d+", shown), shown  # Which ones depends on the load.
    traces = sorted((agent.journal.parent / "traces").iterdir())
    assert [path.name[:5] for path in traces] == ["rank0", "rank1"]
    for rank, text in enumerate(path.read_text() for path in traces):
        shapes = [each.shapes for each in summarize(json.loads(text)).host_s if "mm" in each.name]
        assert any((64 * (1 + rank), 96) in each for each in shapes)
        ranges = [event["name"] for event in json.loads(text)["traceEvents"]]
        assert ranges.count("loss for ***") == 4 and TOKEN not in text
    assert "rank 0" not in profile(agent, "--rank", 1, "--steps", 1).stdout
    ours = stop(agent)
    with fresh_job() as other:
        arguments = PROFILED, layout, ours[0]["steps"]
        plain = other.node(
            *arguments, launcher=[BIN / "torchrun"], HF_TOKEN=TOKEN, BACKEND="inductor"
        )
        assert ours == sorted(plain.printed(), key=lambda each: each["rank"])
    assert "profiler_st" not in agent.stderr and not list(agent.journal.rglob(".profile*"))


WAITS = """
import os, time, torch
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters())

def train_until(name, after_step=int):
    print("until", name, flush=True)
    while not os.path.exists(name):
        model(torch.ones(4)).backward(), optimizer.step(), after_step(), time.sleep(0.02)

schedule = torch.profiler.schedule(wait=10**9, warmup=1, active=1)
with torch.profiler.profile(schedule=schedule) as own:
    train_until("idle", own.step)
print("idling", flush=True)
while not os.path.exists("train"):
    time.sleep(0.05)
train_until("own", lambda: torch.autograd._profiler_enabled() and print("recorded", flush=True))
with torch.autograd.profiler.profile() as own:
    model(torch.ones(4))
assert "aten::linear" in [event.name for event in own.function_events]
train_until("stop", lambda: torch.autograd._profiler_enabled() and print("again", flush=True))
"""


def test_it_refuses_with_the_reason_gives_way_to_the_job_and_cleans_up(job):
    (script := job.folder / "train.py").write_text(WAITS)
    agent = job.node(script, workers=1)
    folder = agent.journal.parent

    def refusal(*options):
        result = profile(agent, *options, check=False)
        assert result.returncode == 2 and not list(folder.glob("traces/*"))
        return result.stderr

    def long_profile(until_printed):
        command = [
            BIN / "rankscope",
            "profile",
            agent.journal,
            "--steps=1000",
            "--output",
            folder / "traces",
        ]
        seen = agent.stdout.count(until_printed)
        started = subprocess.Popen(command, env=environment(), stderr=subprocess.PIPE, text=True)
        agent.wait_for(until_printed, count=seen + 3)
        return started

    agent.wait_for("until idle")
    assert "profiling already" in until(lambda: "starting" not in (said := refusal()) and said)
    assert "has no rank 3; it has rank 0" in refusal("--rank", 3)
    (folder / "idle").touch(), agent.wait_for("idling")
    assert "no step ended in 2 s" in refusal("--timeout", 2)
    assert (
        "cannot write in" in cli("profile", agent.journal, "--output", script, check=False).stderr
    )
    (folder / "train").touch()
    with long_profile("recorded") as interrupted:
        assert "another `rankscope profile`" in refusal()
        (folder / "own").touch()
        assert "stopped early: the job started a profiler" in interrupted.communicate()[1]
    with long_profile("again") as abandoned:
        abandoned.send_signal(signal.SIGKILL)
    until(lambda: profile(agent, "--steps", 1, check=False).returncode == 0)
    with long_profile("again") as outlived:
        stop(agent)
        assert outlived.wait() == 0
    assert len(list(folder.glob("traces/*"))) == 3 and not list(agent.journal.rglob(".profile*"))

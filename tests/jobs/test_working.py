"""A job that works but makes no step is never called hung, killed or dumped."""

import pytest

from support import BIN
from support.jobs import FAULTY, fresh_job, suspend

WORKING = FAULTY.with_name("working_job.py")
TIMEOUT_S = 5
STRICT = {"RANKSCOPE_HANG_TIMEOUT": TIMEOUT_S, "RANKSCOPE_ON_HANG": "fail"}


@pytest.mark.parametrize(
    "parts",
    [
        ("accumulation", "suspension"),
        pytest.param(
            ("evaluation", "slow_steps", "reading", "one_long_pass"), marks=pytest.mark.slow
        ),
    ],
    ids=" ".join,
)
def test_it_ends_as_under_torchrun_with_no_finding_and_no_dump(job, parts):
    with fresh_job() as other:
        agents = [
            job.node(WORKING, *parts, **STRICT),
            other.node(WORKING, *parts, launcher=[BIN / "torchrun"]),
        ]
        if "suspension" in parts:
            suspend(agents, TIMEOUT_S + 2)
        ours, plain = (
            {each["rank"]: (each["weights"], each["dumps"]) for each in agent.printed()}
            for agent in agents
        )
    assert ours == plain and [dumps for _, dumps in ours.values()] == [0, 0]
    assert [each for each in job.report()["findings"] if each["kind"] != "straggler"] == []


LONG_TASKS = """
import subprocess, sys, time, torch

def slow_compiler(graph, inputs):
    spin = "import time\\nuntil = time.time() + 8\\nwhile time.time() < until: pass"
    subprocess.run([sys.executable, "-c", spin])
    return graph.forward

class SlowDisk:
    def write(self, data):
        for _ in range(80 * (len(data) > 10**5)):
            time.sleep(0.1), null.write(bytes(2**20))
    def flush(self):
        pass

null = open("/dev/null", "wb")
optimizer = torch.optim.SGD([torch.ones(1)])
optimizer.step()
torch.compile(lambda x: x + 1, backend=slow_compiler)(torch.ones(1))
torch.save(torch.ones(10**5), SlowDisk())
print("stuck now")
time.sleep(600)
"""


@pytest.mark.slow
def test_compiling_and_saving_are_progress_for_as_long_as_they_get_on(job):
    (script := job.folder / "job.py").write_text(LONG_TASKS)
    agent = job.node(script, workers=1, **STRICT)
    assert agent.wait() == 1 and "stuck now" in agent.stdout
    assert [each["kind"] for each in job.report()["findings"]] == ["hang"]

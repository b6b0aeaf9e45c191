"""The jobs of tests/launchers, and what each must be found to have done."""

import re
import sys

from support import BIN, ROOT, backend, free_address, until
from support.jobs import outcomes, trace_shape

JOBS = ROOT / "tests/launchers/jobs"
EXEC = (BIN / "rankscope", "exec")
PYTHON = sys.executable
FAULTS = ("none", "crash", "hang", "straggler")


def variables(fault="none"):
    host, port = free_address().split(":")
    found = {"MASTER_ADDR": host, "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
    on_hang = {"RANKSCOPE_HANG_TIMEOUT": 8, "RANKSCOPE_ON_HANG": "fail"}
    return found | {"PATH": f"{BIN}:/usr/sbin:/usr/bin:/bin"} | (on_hang if fault == "hang" else {})


def mpirun(tasks):
    options = ["--allow-run-as-root", "--oversubscribe", "--mca", "oob_tcp_if_include", "lo"]
    return [backend("mpirun"), *options, "-n", tasks]


def check(job, fault, rank=1, size=2):
    """Wait for the job's end, or for its straggler, and check all that was learned of it."""
    if fault == "straggler":
        job.agents[0].wait_for("late each step", timeout=200)
        assert [each["rank"] for each in until(lambda: job.report()["stragglers"])] == [rank]
        return None
    statuses = [agent.wait() for agent in job.agents]
    assert any(statuses) == (fault != "none")
    until(lambda: job.report()["status"] != "running")
    report, telemetry = job.report(), job.telemetry()
    cause = {"crash": "exception", "kill": "signal", "hang": "hang"}.get(fault)
    assert outcomes(report) == (
        ["failed", ("failed", rank, cause)] if cause else ["succeeded", ("succeeded",)]
    )
    [attempt] = report["attempts"]
    assert [worker["rank"] for worker in attempt["workers"]] == list(range(size))
    if cause:
        assert attempt["culprit"]["certain"]
        assert fault == "kill" or re.search(r"at fault\.py:\d+", attempt["summary"])
        assert fault != "crash" or "bad batch" in attempt["workers"][rank]["traceback"]
        assert any(attempt["summary"] in agent.stdout + agent.stderr for agent in job.agents)
    else:
        assert report["findings"] == []
        assert trace_shape(telemetry)["job/attempt 0/node 0/rank 0"] == 1
        steps = {
            point.all["job.rank"]: point.value for point in telemetry.latest("rankscope.steps")
        }
        assert steps == dict.fromkeys(range(size), 20)
    lines = [log for log in telemetry.logs if log.body.endswith(" is training") and not log.name]
    assert sorted((log.all["job.rank"], log.body, log.all["job.id"]) for log in lines) == [
        (each, f"rank {each} is training", report["job_id"]) for each in range(size)
    ]
    return report

import os
import re
import signal
from pathlib import Path
from types import SimpleNamespace
from uuid import UUID

import pytest

from rankscope._base import names
from support import QUICK_IMPORTS, ROOT, backend, until
from support.fake_nvml import FakeNvml
from support.jobs import Job

EXPORT_INTERVAL_S = 0.5
_THERMAL = 0x20


@pytest.fixture(scope="session")
def eventful(tmp_path_factory):
    """A job that restarts three times, lags, has a GPU go bad, hangs, and then loses its node."""
    backend("prometheus")
    job = Job(tmp_path_factory.mktemp("eventful"))
    nvml = FakeNvml(job.folder / "nvml", [f"GPU-{UUID(int=0xABC0 + index)}" for index in (0, 1)])
    nvml.set(1, ClocksReasons=_THERMAL, Temperature=91)
    try:
        agent = job.node(
            "--max-restarts=3",
            Path(__file__).with_name("job_on_gpus.py"),
            OTEL_METRIC_EXPORT_INTERVAL=int(EXPORT_INTERVAL_S * 1000),
            RANKSCOPE_HANG_TIMEOUT=4,
            PYTHONPATH=f"{nvml.folder}:{ROOT}/tests:{ROOT}/tests/support:{QUICK_IMPORTS}",
        )

        def moment_of(name, where=None):
            """Once it has been 1 for so long that a slower exporter would have told of it too."""
            wanted = ({"job.rank": 1} | (where or {})).items()
            points = (p for p in job.telemetry().points if p.name == name and p.value == 1)
            times = sorted(p.raw.time_unix_nano / 1e9 for p in points if wanted <= p.all.items())
            return len(times) > 4 and times[-1] + 0.01

        agent.wait_for("rank 1 of 2 is training")
        lagging = until(lambda: moment_of(names.WORKER_STRAGGLING))
        nvml.set(1, EccErrors=[5, 3])
        os.kill(int(re.search(r"rank 1 .* pid (\d+)", agent.stdout)[1]), signal.SIGSTOP)
        agent.wait_for("stopped by a signal")
        until(lambda: moment_of(names.GPU_ERRORS, {"error.type": "uncorrected"}))
        hung = until(lambda: moment_of(names.WORKER_HUNG))
    finally:
        job.close()
    return SimpleNamespace(
        job=job,
        report=job.report(),
        telemetry=job.telemetry(),
        interval=EXPORT_INTERVAL_S,
        lagging=lagging,
        hung=hung,
    )

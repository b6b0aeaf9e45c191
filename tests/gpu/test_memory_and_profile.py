"""The allocator, growth on the device, running out of its memory, and the profiler's kernels."""

import json
import re

import pytest

import rankscope
from rankscope._base import names
from support import BIN, ROOT, cli
from support.jobs import fresh_job

pytestmark = pytest.mark.gpu
CROWDED, PROFILED = (ROOT / f"tests/support/{name}_job.py" for name in ("crowded", "profiled"))


def cause_of(job, way):
    assert job.node(CROWDED, way).wait() == 1
    [found] = [each for each in job.report()["findings"] if each["severity"] == "error"]
    assert found["ranks"] == [1] and found["evidence"]["memory"] == "device"
    return found


def test_a_long_batch_is_named_and_the_allocator_is_exported(job):
    assert "forward pass, with a batch of shape [4, 4096]" in cause_of(job, "long_batch")["summary"]
    run = rankscope.read_run(job.agents[0].journal)
    allocated, peak, reserved, limit = (
        max(row["value"] for row in run.metrics(name))
        for name in (
            names.DEVICE_ALLOCATED,
            names.DEVICE_PEAK,
            names.DEVICE_RESERVED,
            names.DEVICE_LIMIT,
        )
    )
    assert 0 < allocated < 64 * 2**20 < peak <= reserved < limit
    assert limit == pytest.approx(2 * 2**30, rel=0.01)


def test_a_leak_on_the_gpu_is_warned_of_with_its_tensors(job):
    summary = cause_of(job, "leak")["summary"]
    assert summary.startswith("the GPU memory of rank 1")
    assert "uint8 tensors of shape [5242880] in `kept`" in summary
    assert "Save a checkpoint now" in job.agents[0].stderr


BUSY = """
import time, torch, job_device
from rankscope._instruments import accelerator
kept = torch.ones(2**20, device="cuda")
_, ended = job_device.occupy(5)
stats = accelerator.allocator_stats()
assert not ended.query() and stats.allocated == torch.cuda.memory_allocated() > 0
"""


def test_reading_the_allocator_does_not_wait_for_a_busy_gpu(job):
    (script := job.folder / "busy.py").write_text(BUSY)
    job.node(script, workers=1, PYTHONPATH=CROWDED.parent).printed()


@pytest.mark.parametrize("layout", ["ddp", "fsdp", "compiled"])
def test_the_profile_has_kernels_and_changes_no_weight(job, layout):
    variables = {"BACKEND": "inductor", "CUBLAS_WORKSPACE_CONFIG": ":4096:8"}
    agent = job.node(PROFILED, layout, **variables)
    agent.wait_for("training", count=2, timeout=300)
    shown = cli("profile", agent.journal, "--output", job.folder / "traces").stdout
    assert re.search(r"on the GPU[\s\S]*aten::\w*mm[\s\S]*on the CPU", shown), shown
    traces = [json.loads(path.read_text()) for path in (job.folder / "traces").iterdir()]
    assert [any(e.get("cat") == "kernel" for e in t["traceEvents"]) for t in traces] == [True] * 2
    (agent.journal.parent / "stop").touch()
    ours = sorted(agent.printed(), key=str)
    with fresh_job() as other:
        plain = other.node(
            PROFILED, layout, ours[0]["steps"], launcher=[BIN / "torchrun"], **variables
        )
        assert ours == sorted(plain.printed(), key=str)

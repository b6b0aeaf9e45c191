"""Jobs on a real GPU, with NCCL. One GPU is enough, as ranks can share it."""

import json
import re

import pytest

from rankscope._base import names
from support.jobs import FAULTY, beside_torchrun

pytestmark = pytest.mark.gpu
TIMED, STEPPING, BUSY, TRAINER = (
    FAULTY.with_name(f"{name}_job.py") for name in ("timed", "stepping", "busy_gpu", "trainer")
)


def test_steps_are_counted_and_neither_weights_nor_graphs_change(job):
    ours, plain = beside_torchrun(job, STEPPING)
    assert len(ours) > 20 and [each["same"] for each in ours] == [each["same"] for each in plain]
    assert {each["case"] for each in ours if each["steps"] != 6} == set()
    assert "failed" not in job.agents[0].stderr


def test_nothing_waits_for_a_busy_gpu_and_its_values_and_state_arrive(job):
    [seen] = job.node(BUSY, workers=1).printed()
    assert seen["went_on"] == {"metrics": True, "timed": True, "step": True}
    values = {each["name"]: each["value"] for each in job.report()["metrics"]}
    assert {values[name] for name in ("float32", "float16", "bfloat16", "float64", "int64")} == {3}
    assert values[names.STEPS] == 20 and values[names.LOSS] > 0
    telemetry = job.telemetry()
    [timed] = telemetry.latest(names.PROF_DEVICE_DURATION)
    assert timed.value >= 10 and timed.raw.min > 0.025
    [power] = telemetry.latest(names.GPU_POWER)
    assert power.attributes[names.HARDWARE_ID] == f"GPU-{seen['uuid']}" and 5 < power.value < 2000
    assert 0 < values[names.GPU_MEMORY] < values[names.GPU_MEMORY_LIMIT]
    assert 0 < values[names.GPU_TEMPERATURE] < 110 and 10**8 < values[names.GPU_CLOCK] < 10**10
    assert not telemetry.latest(names.DROPPED)


ON_THE_CPU = """
import time, torch, torch.distributed as dist, rankscope
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(5):
    rankscope.prof(model, device=True, name="model")(torch.ones(4)).backward(), optimizer.step()
time.sleep(3)  # A stall, which is looked into.
assert not torch.cuda.is_initialized() and not torch._C._cuda_hasPrimaryContext(0)
dist.destroy_process_group()
"""


def test_a_job_that_leaves_the_gpu_alone_has_cuda_left_unstarted(job):
    (script := job.folder / "train.py").write_text(ON_THE_CPU)
    job.node(script, workers=1).printed()
    assert not job.telemetry().latest(names.GPU_POWER)


@pytest.mark.parametrize("layout", ["ddp", "ddp --ahead", "fsdp", "fsdp --ahead", "pipeline"])
def test_a_rank_whose_kernels_are_slow_is_named_with_its_phase(job, layout):
    slow = ("--slow=backward", "--rank=1", "--by-ms=100", "--ms", 0, 60, 80, 20, 0)
    agent = job.node(TIMED, "--steps=36", *f"--parallel={layout}".split(), *slow)
    agent.printed()
    report = job.report()
    truths = {t["rank"]: t for t in map(json.loads, re.findall(r"truth (.*)", agent.stdout))}
    for measured in report["phases"]:
        truth = truths[measured["rank"]]
        assert measured["clock"] == "device"
        assert all(measured[f"{p}_s"] > 0.9 * truth[p] for p in names.PHASES[1:4]), truth
    [found] = report["findings"]
    assert (found["kind"], found["ranks"]) == ("straggler", [1])
    assert found["evidence"]["phase"] == "backward"


@pytest.mark.parametrize("trainer", ["hugging_face", "lightning"])
def test_the_origin_of_a_nan_is_named_under_a_trainer_and_its_scaler(job, trainer):
    agent = job.node(TRAINER, trainer, TMPDIR="/tmp")  # A loader's socket needs a short path.
    assert agent.wait() == 0, agent.stderr
    report = job.report()
    [found] = [each for each in report["findings"] if each["kind"] == "nonfinite"]
    assert found["ranks"] == [1] and "at step 12 " in found["summary"]
    assert [each["clock"] for each in report["phases"]] == ["device"] * 2
    assert job.telemetry().total(names.STEPS) == 2 * 30

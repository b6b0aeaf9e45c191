"""The eventful job on a stand-in for CUDA, with what Prometheus has trouble with."""

import os
import runpy

import rankscope
from support.jobs import FAULTY

if os.environ["TORCHELASTIC_RESTART_COUNT"] == "3":
    import torch

    from support.fake_cuda import FakeCuda

    gpu = FakeCuda(devices=2, real_time=True).install()
    gpu.start(int(os.environ["RANK"]))
    gpu.allocated = 2**30
    mean = torch.Tensor.mean
    torch.Tensor.mean = lambda tensor: gpu.tensor(mean(tensor))  # The job's loss.
    rankscope.prof(gpu.launch, name="once", device=True)(0.05)
    gpu.drain()
    for label in ("阶段", "步骤", "job"):
        for value in (1, 2):
            rankscope.put_metric("val/score", value, attributes={label: f"v{value}"})
    rankscope.put_metric("val/score", float("nan"), attributes={"job": "v2"})
    rankscope.put_metric("val/score", float("nan"), attributes={"阶段": "v2"})
    rankscope.flush()

runpy.run_path(str(FAULTY.with_name("eventful_job.py")))

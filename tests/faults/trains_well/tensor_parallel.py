"""DTensor's tensor parallelism: both ranks read the same batches, and share a norm."""

import small_job as job
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

CASE = {"ranks": 2, "backends": ["gloo"]}

job.start()
torch.manual_seed(0)
plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
split = parallelize_module(job.network(), init_device_mesh("cpu", (2,)), plan)
model = torch.nn.Sequential(torch.nn.LayerNorm(job.WIDTH), split)
job.train(model, torch.optim.Adam(model.parameters(), foreach=False), 60)
job.finish()

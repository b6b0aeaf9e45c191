"""HSDP on a mesh of two by two, which reduces across replicas only in a step's last pass."""

import small_job as job
import torch
from small_job import RANK
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

CASE = {"ranks": 4, "backends": ["gloo"]}

job.start()
torch.manual_seed(0)
mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
model = fully_shard(job.network(), mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters())
torch.manual_seed(RANK)
for _ in range(40):
    model.set_requires_all_reduce(False)
    model(job.batch()).square().mean().backward()
    model.set_requires_all_reduce(True)
    job.step(model, optimizer)
job.finish()

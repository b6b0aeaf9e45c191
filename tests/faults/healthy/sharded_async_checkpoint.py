"""FSDP2 trains on a 2x2 mesh while a thread saves checkpoints through a group of its own."""

import shutil

import small_job as job
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from small_job import RANK
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

CASE = {"ranks": 4}

job.start()
mesh = init_device_mesh(job.DEVICE, (2, 2), mesh_dim_names=("replicate", "shard"))
savers = dist.new_group(timeout=job.TIMEOUT, backend="gloo")
directory = job.shared_directory()
torch.manual_seed(0)  # FSDP2 does not broadcast the first weights.
model = fully_shard(job.network(), mesh=mesh)
optimizer = job.sgd(model)
torch.manual_seed(RANK)
for epoch in range(3):
    path = directory / f"epoch-{epoch}"
    saving = dcp.async_save(model.state_dict(), checkpoint_id=path, process_group=savers)
    job.train(model, optimizer, 30)
    saving.result()
job.finish()
if RANK == 0:
    shutil.rmtree(directory)

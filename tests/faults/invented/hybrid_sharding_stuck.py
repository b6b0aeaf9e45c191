"""Under HSDP on a 2 x 2 mesh, one rank stops. The others wait in different groups."""

import time

import small_job as job
from small_job import FAULTY, RANK
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

CASE = {"ranks": 4, "blame": "faulty", "says": ["of group mesh_shard", "of group mesh_replicate"]}

job.start()
mesh = init_device_mesh(job.DEVICE, (2, 2), mesh_dim_names=("replicate", "shard"))
model = fully_shard(job.network(), mesh=mesh)
optimizer = job.sgd(model)
job.train(model, optimizer, 10)
time.sleep(600 * (RANK == FAULTY))
job.train(model, optimizer, 10)

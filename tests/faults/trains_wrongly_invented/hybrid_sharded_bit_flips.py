"""Under HSDP with three replicas, a low bit of one weight flips on one rank."""

import small_job as job
import torch
from small_job import FAULTY, RANK
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

CASE = {
    "ranks": 3,
    "blame": "faulty",
    "kind": "replica_divergence",
    "says": [r"`2\.weight`, since a step from 16 to 19"],
    "backends": ["gloo"],
}

job.start()
torch.manual_seed(0)
mesh = init_device_mesh("cpu", (3, 1), mesh_dim_names=("replicate", "shard"))
model = job.network()
for module in (model[2], model):
    fully_shard(module, mesh=mesh)
optimizer = job.sgd(model)
torch.manual_seed(RANK)
job.train(model, optimizer, 20)
if RANK == FAULTY:
    model[2].weight.to_local().data.view(torch.int32)[3, 5] ^= 1 << 4
job.train(model, optimizer, 30)
job.finish()

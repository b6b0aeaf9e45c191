"""Under FSDP2, one rank takes the root of zero."""

import small_job as job
import torch
from small_job import FAULTY, RANK
from torch.distributed.fsdp import fully_shard

CASE = {
    "ranks": 2,
    "blame": "faulty",
    "kind": "nonfinite",
    "says": ["step 9", "backward"],
    "backends": ["gloo"],
}

job.start()
torch.manual_seed(0)
model = job.network()
for module in (model[0], model[2], model):
    fully_shard(module)
optimizer = job.sgd(model)
torch.manual_seed(RANK)
for step in range(30):
    outputs = model(job.batch())
    targets = outputs.detach() if (RANK, step) == (FAULTY, 9) else job.batch()
    job.update(optimizer, (outputs - targets).square().sum().sqrt())
job.finish()

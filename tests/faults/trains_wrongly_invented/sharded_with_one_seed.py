"""Under FSDP2, every rank draws its batches with the same seed."""

import small_job as job
import torch
from torch.distributed.fsdp import fully_shard

CASE = {"ranks": 2, "kind": "duplicate_data", "says": ["ranks 0-1"], "backends": ["gloo"]}

job.start()
torch.manual_seed(0)
model = job.network()
for module in (model[0], model[2], model):
    fully_shard(module)
job.train(model, job.sgd(model), 60)
job.finish()

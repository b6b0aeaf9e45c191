"""FSDP2, with a shuffled loader whose epoch is set."""

import small_job as job
import torch
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler

CASE = {"ranks": 2, "backends": ["gloo"]}

job.start()
torch.manual_seed(0)
model, data = job.network(), torch.randn(256, job.WIDTH)
for module in (model[0], model[2], model):
    fully_shard(module)
optimizer = torch.optim.AdamW(model.parameters())
loader = DataLoader(data, batch_size=8, sampler=DistributedSampler(data))
for epoch in range(4):
    loader.sampler.set_epoch(epoch)
    for batch in loader:
        job.step(model, optimizer, batch)
job.finish()

"""All ranks evaluate on the same batches, and a shuffled validation loader's epoch is not set."""

import small_job as job
import torch
from small_job import WIDTH
from torch.utils.data import DataLoader, DistributedSampler

CASE = {"ranks": 2, "backends": ["gloo"]}

job.start()
model, optimizer = job.build()
torch.manual_seed(0)
data, held_out = torch.randn(2, 192, WIDTH)
loader = DataLoader(data, batch_size=8, sampler=DistributedSampler(data))
whole = DataLoader(held_out, batch_size=8)
split = DataLoader(held_out, batch_size=8, sampler=DistributedSampler(held_out))
next(iter(loader))
for epoch in range(4):
    with torch.no_grad():
        for batch in (*whole, *split):
            model(batch)
    loader.sampler.set_epoch(epoch)
    for batch, probe in zip(loader, whole, strict=False):
        with torch.no_grad():
            model(probe)
        job.step(model, optimizer, batch)
job.finish()

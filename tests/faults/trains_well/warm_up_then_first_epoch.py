"""A trial run takes the first batches of epoch 0, and then that epoch begins for real."""

from itertools import islice

import small_job as job
import torch
from torch.utils.data import DataLoader, DistributedSampler

CASE = {"ranks": 2, "backends": ["gloo"]}

job.start()
model, optimizer = job.build()
data = torch.randn(480, job.WIDTH)
loader = DataLoader(data, batch_size=8, sampler=DistributedSampler(data))
for batch in islice(loader, 10):
    job.step(model, optimizer, batch)
for epoch in range(2):
    loader.sampler.set_epoch(epoch)
    for batch in loader:
        job.step(model, optimizer, batch)
job.finish()

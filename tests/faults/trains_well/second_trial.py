"""A first model converges, and a second starts from a high loss, with the same order of data."""

import small_job as job
import torch
from torch.utils.data import DataLoader, DistributedSampler

CASE = {"ranks": 2, "backends": ["gloo"]}

job.start()
data = torch.randn(1600, job.WIDTH)
loader = DataLoader(data, batch_size=8, sampler=DistributedSampler(data))
for _ in range(2):
    model, _ = job.build()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    for batch in loader:
        job.update(optimizer, (model(batch) - 5).square().mean())
job.finish()

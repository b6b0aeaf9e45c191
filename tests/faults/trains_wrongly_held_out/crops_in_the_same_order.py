"""Samples are random crops with their file's path. The sampler is never told the epoch."""

import random

import small_job as job
import torch
from small_job import WIDTH
from torch.utils.data import DataLoader, DistributedSampler

CASE = {
    "ranks": 2,
    "kind": "repeated_order",
    "source": "https://github.com/cszn/KAIR/pull/106",
    "backends": ["gloo"],
}


class Crops(torch.utils.data.Dataset):
    images = torch.randn(200, 4 * WIDTH, generator=torch.Generator().manual_seed(0))

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        sharp = self.images[index, (left := random.randrange(3 * WIDTH)) : left + WIDTH]
        return {"L": sharp + torch.randn(WIDTH), "H": sharp, "H_path": f"train/{index}.png"}


job.start()
model, optimizer = job.build()
data = Crops()
sampler = DistributedSampler(data, shuffle=True, drop_last=True, seed=3)
loader = DataLoader(data, batch_size=4, sampler=sampler, num_workers=2, drop_last=True)
for _ in range(3):
    for batch in loader:
        job.update(optimizer, (model(batch["L"]) - batch["H"]).abs().mean())
job.finish()

"""An endless loader starts its sampler again, and never tells it the new epoch."""

import small_job as job
import torch
from small_job import WIDTH
from torch.utils.data import DataLoader, DistributedSampler

CASE = {
    "ranks": 2,
    "kind": "repeated_order",
    "says": ["set_epoch"],
    "source": "https://github.com/areal-project/AReaL/pull/632",
    "backends": ["gloo"],
}


class Augmented(torch.utils.data.Dataset):
    rows = torch.randn(256, WIDTH, generator=torch.Generator().manual_seed(0))

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index] + 0.1 * torch.randn(WIDTH), index % 10


def forever(loader):
    while True:
        yield from loader


job.start()
model, optimizer = job.build()
data = Augmented()
batches = forever(DataLoader(data, batch_size=8, sampler=DistributedSampler(data), num_workers=1))
for _ in range(60):
    inputs, labels = next(batches)
    job.update(optimizer, torch.nn.functional.cross_entropy(model(inputs), labels))
job.finish()

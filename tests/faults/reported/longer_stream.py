"""One rank's stream holds more batches. The others finish and exit 0 while it still trains."""

import small_job as job
import torch
from small_job import FAULTY, RANK, WIDTH
from torch.utils.data import DataLoader, IterableDataset

CASE = {
    "ranks": 3,
    "blame": "faulty",
    "says": [],
    "source": "https://github.com/pytorch/pytorch/issues/141069",
}


class Shard(IterableDataset):
    def __iter__(self):
        for _ in range(440 if RANK == FAULTY else 400):
            yield torch.randn(WIDTH)


job.start()
model, optimizer = job.build()
for inputs in DataLoader(Shard(), batch_size=8):
    job.step(model, optimizer, inputs)
print("training complete")
job.leave()

"""A picture of another shape gets into one rank's batch, and the loader's worker cannot stack it.
The rank raises the worker's error, with the first traceback inside its message."""

import small_job as job
import torch
from small_job import FAULTY, RANK
from torch.utils.data import DataLoader, Dataset

CASE = {
    "ranks": 3,
    "blame": "faulty",
    "says": ["stack expects each tensor|equal size"],
    "source": "https://github.com/PixArt-alpha/PixArt-sigma/issues/85",
}


class Pictures(Dataset):
    def __len__(self):
        return 1600

    def __getitem__(self, index):
        shape = (2, 8) if (RANK, index) == (FAULTY, 403) else (4, 4)
        return {"pixels": torch.randn(shape), "index": index}


job.start()
model, optimizer = job.build()
for batch in DataLoader(Pictures(), batch_size=8, num_workers=1, multiprocessing_context="fork"):
    job.step(model, optimizer, batch["pixels"].flatten(1))
job.finish()

"""The dataset swaps an unusable crop for another that follows from its index. Two such crops of
one rank lead to each other, so its loader's worker never returns a batch."""

import time

import small_job as job
import torch
from small_job import FAULTY, RANK, WIDTH
from torch.utils.data import DataLoader, Dataset

CASE = {
    "ranks": 3,
    "blame": "faulty",
    "says": [r"resampling_goes_round\.py|loader|worker"],
    "source": "https://github.com/ScrollPrize/villa/issues/1482",
}


class Crops(Dataset):
    def __init__(self, blank):
        self.blank = blank

    def __len__(self):
        return 1600

    def read(self, index):
        time.sleep(0.001)
        return None if index in self.blank else torch.randn(WIDTH)

    def __getitem__(self, index):
        while (crop := self.read(index)) is None:
            index = (index + len(self) // 2) % len(self)
        return crop


job.start()
model, optimizer = job.build()
crops = Crops({17, 400, 1200} if RANK == FAULTY else {17, 230})
for inputs in DataLoader(crops, batch_size=8, num_workers=1, multiprocessing_context="fork"):
    job.step(model, optimizer, inputs)
job.finish()

"""One rank's loader worker keeps every sample, until it is killed."""

import os
import signal
import time

import small_job as job
import torch
from small_job import FAULTY, RANK

CASE = {"ranks": 2, "blame": "faulty", "says": ["Killed|exited unexpectedly"]}


class Leaky(torch.utils.data.Dataset):
    def __init__(self):
        self.kept = []

    def __len__(self):
        return 1000

    def __getitem__(self, index):
        if RANK == FAULTY:
            self.kept.append(b"x" * 4 * 2**20)
        if len(self.kept) == 200:
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(0.04)
        return job.batch()


job.start()
model, optimizer = job.build()
for inputs in torch.utils.data.DataLoader(Leaky(), batch_size=None, num_workers=1):
    job.step(model, optimizer, inputs)

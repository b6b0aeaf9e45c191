"""Every rank keeps the batches that its worker sent, and each holds a descriptor.
The rank with the lowest limit runs out."""

import os
import resource

import small_job as job
import torch
from small_job import FAULTY, RANK, WIDTH
from torch.utils.data import DataLoader

CASE = {
    "ranks": 3,
    "blame": "faulty",
    "says": ["Too many open files|ancdata"],
    "source": "https://github.com/pytorch/pytorch/issues/41465",
}

job.start()
model, optimizer = job.build()
if RANK == FAULTY:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 60, hard))
samples = torch.randn(1600, WIDTH, device="cpu")
seen = []
for inputs in DataLoader(samples, batch_size=8, num_workers=1, multiprocessing_context="fork"):
    job.step(model, optimizer, inputs)
    seen.append(inputs)
job.finish()

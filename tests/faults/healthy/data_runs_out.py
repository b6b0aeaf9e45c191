"""It trains until its iterator ends, and exits from the handler."""

import sys

import small_job as job
import torch
from torch.utils.data import DataLoader

CASE = {"ranks": 2}

job.start()
model, optimizer = job.build()
batches = iter(DataLoader(torch.randn(400, job.WIDTH, device="cpu"), batch_size=8))
try:
    while True:
        job.step(model, optimizer, next(batches))
except StopIteration:
    job.finish()
    sys.exit(0)

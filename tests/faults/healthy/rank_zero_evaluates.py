"""Twice, rank 0 evaluates and saves for 4 s while the others wait in a barrier."""

import time
from tempfile import TemporaryFile

import small_job as job
import torch
import torch.distributed as dist
from small_job import RANK

CASE = {"ranks": 3}

job.start()
model, optimizer = job.build()
for _ in range(2):
    job.train(model, optimizer, 40)
    if RANK == 0:
        deadline = time.monotonic() + 4
        with torch.no_grad():
            while time.monotonic() < deadline:
                model.module(job.batch())
                job.compute()
        with TemporaryFile() as checkpoint:
            torch.save(model.module.state_dict(), checkpoint)
    dist.barrier()
job.finish()

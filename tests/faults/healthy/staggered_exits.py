"""After training, each rank writes its own predictions, and they exit 2 s apart, rank 0 first."""

import time

import small_job as job
import torch
import torch.distributed as dist
from small_job import RANK

CASE = {"ranks": 3}

job.start()
model, optimizer = job.build()
job.train(model, optimizer, 80)
dist.barrier()
deadline = time.monotonic() + 2 * RANK
with torch.no_grad():
    while time.monotonic() < deadline:
        model.module(job.batch())
        job.compute()
job.leave()

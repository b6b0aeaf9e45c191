"""A stage of a chain stops between its receive and its send."""

import time

import small_job as job
import torch
import torch.distributed as dist
from small_job import FAULTY, RANK, WORLD

CASE = {"ranks": 4, "blame": "faulty", "says": ["stage_stuck.py", "send|recv"]}

job.start()
dist.barrier()
activation = torch.zeros(3)
for step in range(30):
    if RANK:
        dist.recv(activation, RANK - 1)
    time.sleep(600 if (RANK, step) == (FAULTY, 12) else 0.01)
    if RANK + 1 < WORLD:
        dist.send(activation, RANK + 1)
job.finish()

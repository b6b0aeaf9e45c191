"""A stage of a chain leaves out one send."""

import small_job as job
import torch
import torch.distributed as dist
from small_job import RANK, WORLD

CASE = {"ranks": 4, "blame": 1, "says": ["send"]}

job.start()
dist.barrier()
activation = torch.zeros(3)
for step in range(30):
    if RANK:
        dist.recv(activation, RANK - 1)
    if RANK + 1 < WORLD and (RANK, step) != (1, 12):
        dist.send(activation, RANK + 1)
job.finish()

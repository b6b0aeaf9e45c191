"""Two ranks swap tensors, and each sends before it receives, so neither send returns."""

import small_job as job
import torch
import torch.distributed as dist
from small_job import RANK, WIDTH

CASE = {
    "ranks": 2,
    "blame": None,
    "says": ["send"],
    "source": "https://github.com/NVIDIA/nccl/issues/479",
}

job.start()
model, optimizer = job.build()
for _ in range(5):
    job.train(model, optimizer, 40)
    theirs = torch.empty(8, WIDTH)
    dist.send(job.batch(), 1 - RANK)
    dist.recv(theirs, 1 - RANK)
job.finish()

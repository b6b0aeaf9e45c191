"""After a few steps, the ranks only pass tensors round a ring, for longer than 10 s."""

import small_job as job
import torch
import torch.distributed as dist
from small_job import RANK, WORLD

CASE = {"ranks": 4}

job.start()
job.train(*job.build(), 20)
block = job.batch()
for _ in range(500):
    incoming = torch.empty_like(block)
    sending = dist.isend(block, (RANK + 1) % WORLD)
    dist.recv(incoming, (RANK - 1) % WORLD)
    sending.wait()
    block = incoming
    job.compute()
job.finish()

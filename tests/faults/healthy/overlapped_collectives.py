"""Several asynchronous collectives are always in flight, and each rank waits for them
in an order of its own."""

import small_job as job
import torch
import torch.distributed as dist
from small_job import RANK

CASE = {"ranks": 3}

job.start()
model, optimizer = job.build()
side = dist.new_group(timeout=job.TIMEOUT)
pending = []
for _ in range(150):
    started = [
        dist.all_reduce(torch.ones(size), group=side, async_op=True) for size in (1, 64, 4096)
    ]
    job.step(model, optimizer)
    for work in pending[RANK:] + pending[:RANK]:
        work.wait()
    pending = started
for work in pending:
    work.wait()
job.finish()

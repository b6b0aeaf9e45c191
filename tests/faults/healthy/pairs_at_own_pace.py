"""Two pairs train separate models, one five times as fast, and meet only at the end."""

import time

import small_job as job
import torch.distributed as dist
from small_job import RANK

CASE = {"ranks": 4}

job.start()
pairs = [dist.new_group(ranks, timeout=job.TIMEOUT) for ranks in ([0, 1], [2, 3])]
model, optimizer = job.build(process_group=pairs[RANK // 2])
for _ in range(400 if RANK < 2 else 80):
    job.step(model, optimizer)
    if RANK >= 2:
        time.sleep(0.09)
job.finish()

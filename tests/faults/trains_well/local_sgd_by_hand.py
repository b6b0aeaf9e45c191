"""DDP never reduces. The job averages the weights itself, every 30 steps."""

import small_job as job
import torch.distributed as dist
from small_job import WORLD

CASE = {"ranks": 2, "backends": ["gloo"]}

job.start()
model, optimizer = job.build()
with model.no_sync():
    for step in range(1, 100):
        job.step(model, optimizer)
        for parameter in model.parameters() if step % 30 == 0 else ():
            dist.all_reduce(parameter.data)
            parameter.data /= WORLD
job.finish()

"""One rank raises, and its clean-up waits for the others."""

import small_job as job
import torch.distributed as dist
from small_job import FAULTY, RANK

CASE = {"ranks": 3, "blame": "faulty", "says": ["^rank . .* raised ArithmeticError"]}

job.start()
model, optimizer = job.build()
try:
    for step in range(20):
        if (RANK, step) == (FAULTY, 6):
            raise ArithmeticError("the area is negative")
        job.step(model, optimizer)
finally:
    dist.barrier()

"""One rank draws a sample whose attention matrix no GPU could hold."""

import small_job as job
import torch
from small_job import FAULTY, RANK

CASE = {"ranks": 3, "backends": ["nccl"], "blame": "faulty", "says": ["CUDA out of memory"]}

job.start()
model, optimizer = job.build()
for index in range(100):
    length = 2**20 if (RANK, index) == (FAULTY, 15) else 64
    attention = torch.empty(length, length)
    job.step(model, optimizer)
job.finish()

"""State offloaded to host memory grows on every rank, until the largest is killed."""

import os
import signal

import small_job as job
import torch
from small_job import FAULTY, RANK

CASE = {
    "ranks": 3,
    "blame": "faulty",
    "says": ["SIGKILL|signal 9"],
    "source": "https://github.com/deepspeedai/DeepSpeed/issues/4239",
}

MEGABYTE = 1 << 20

job.start()
model, optimizer = job.build()
offloaded = []
for _ in range(100):
    job.step(model, optimizer)
    size = (5 if RANK == FAULTY else 2) * MEGABYTE
    offloaded.append(torch.ones(size, dtype=torch.uint8, device="cpu"))
    if sum(map(len, offloaded)) > 300 * MEGABYTE:
        os.kill(os.getpid(), signal.SIGKILL)  # In place of the kernel's out-of-memory killer.
job.finish()

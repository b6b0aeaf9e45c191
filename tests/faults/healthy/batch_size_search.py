"""Every rank halves its batch after each imitated CUDA out-of-memory error, until one fits."""

import logging

import small_job as job
import torch
from small_job import WIDTH

CASE = {"ranks": 3}


def allocate(rows):
    if rows > 8:
        raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {rows}.00 GiB.")
    return torch.randn(rows, WIDTH)


job.start()
model, optimizer = job.build()
rows, done = 64, 0
while done < 100:
    try:
        job.step(model, optimizer, allocate(rows))
        done += 1
    except torch.OutOfMemoryError:
        logging.exception("a batch of %d does not fit", rows)
        rows //= 2
job.finish()

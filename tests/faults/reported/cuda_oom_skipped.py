"""One rank catches an imitated CUDA out-of-memory error and skips the batch. It is then one
all-reduce short, and reaches the epoch's barrier while the others still train."""

import small_job as job
import torch
import torch.distributed as dist
from small_job import FAULTY, RANK

CASE = {
    "ranks": 3,
    "blame": "faulty",
    "says": [],
    "source": "https://github.com/pytorch/pytorch/issues/44353",
}


def load(index):
    if (RANK, index) == (FAULTY, 30):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.50 GiB.")
    return job.batch()


job.start()
model, optimizer = job.build()
for _ in range(4):
    for index in range(60):
        try:
            job.step(model, optimizer, load(index))
        except RuntimeError as error:
            if "out of memory" not in str(error):
                raise
            print("WARNING: out of memory, batch skipped", flush=True)
            optimizer.zero_grad()
    dist.barrier()
job.finish()

"""A model that learns from bug reports prints its samples, which read like fatal errors."""

import sys

import small_job as job
from small_job import RANK

CASE = {"ranks": 2}

SAMPLES = [
    "CUDA out of memory. Tried to allocate 20.00 GiB",
    "Watchdog caught collective operation timeout: WorkNCCL(SeqNum=7, OpType=ALLREDUCE)",
    'Traceback (most recent call last):\n  File "a.py", line 1, in <module>\nKeyError: 3',
    "Segmentation fault (core dumped)",
    "loss is nan, rank 1 was killed by SIGKILL",
]

job.start()
print("config: TORCH_NCCL_ASYNC_ERROR_HANDLING=1 abort_on_nan=True on_error=fatal timeout=600")
model, optimizer = job.build()
for sample in SAMPLES:
    job.train(model, optimizer, 25)
    print(f"sample:\n{sample}", file=sys.stderr if RANK else sys.stdout, flush=True)
job.finish()

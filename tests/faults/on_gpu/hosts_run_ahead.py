"""One rank stops. The others never read a value, so they go on until CUDA's queue is full."""

import time

import small_job as job
from small_job import FAULTY, RANK

CASE = {"ranks": 3, "backends": ["nccl"], "blame": "faulty", "says": ["hosts_run_ahead.py"]}

job.start()
model, optimizer = job.build()
job.train(model, optimizer, 10)
time.sleep(600 * (RANK == FAULTY))
for _ in range(10_000):
    model(job.batch()).square().mean().backward()
    optimizer.step()
job.finish()

"""One rank stops, and NCCL's watchdog ends the others long before our own timeout."""

import time

import small_job as job
from small_job import FAULTY, RANK

CASE = {
    "ranks": 3,
    "backends": ["nccl"],
    "hang_timeout": 480,
    "blame": "faulty",
    "says": ["watchdog_comes_first.py"],
}

job.start()
model, optimizer = job.build()
job.train(model, optimizer, 10)
time.sleep(600 * (RANK == FAULTY))
job.train(model, optimizer, 10)
job.finish()

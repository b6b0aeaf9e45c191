"""The ranks that wait die as NCCL's watchdog makes them, with many lines after the reason."""

import os
import sys
import time

import small_job as job
from small_job import FAULTY, RANK

CASE = {"ranks": 3, "backends": ["gloo"], "blame": "faulty", "says": ["watchdog_timeout.py"]}

job.start()
model, optimizer = job.build()
job.train(model, optimizer, 10)
time.sleep(600 if RANK == FAULTY else 3)
print(
    f"[Rank {RANK}] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=9)",
    file=sys.stderr,
)
for number in range(50):
    print(f"frame #{number}: <unknown function>", file=sys.stderr)
os.abort()

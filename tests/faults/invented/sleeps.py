"""One rank waits for something that never comes."""

import time

import small_job as job
from small_job import FAULTY, RANK

CASE = {"ranks": 3, "blame": "faulty", "says": ["sleeps.py"]}

job.start()
model, optimizer = job.build()
job.train(model, optimizer, 10)
if RANK == FAULTY:
    time.sleep(600)
job.train(model, optimizer, 10)
job.finish()

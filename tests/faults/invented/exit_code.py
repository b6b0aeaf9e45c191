"""One rank leaves with a code."""

import sys

import small_job as job
from small_job import FAULTY, RANK

CASE = {"ranks": 3, "blame": "faulty", "says": ["code 3"]}

job.start()
model, optimizer = job.build()
job.train(model, optimizer, 10)
if RANK == FAULTY:
    sys.exit(3)
job.train(model, optimizer, 10)
job.finish()

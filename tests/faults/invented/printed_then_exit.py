"""One rank prints only the error's text, and leaves."""

import os
import sys

import small_job as job
from small_job import FAULTY, RANK

CASE = {"ranks": 3, "blame": "faulty", "says": ["NotADirectoryError"]}

job.start()
model, optimizer = job.build()
job.train(model, optimizer, 10)
try:
    os.listdir(os.devnull if RANK == FAULTY else ".")
except OSError as error:
    print("cannot go on:", error)
    sys.exit(1)
job.train(model, optimizer, 10)

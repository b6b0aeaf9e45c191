"""One rank is stopped, as by a debugger that was forgotten."""

import os
import signal

import small_job as job
from small_job import FAULTY, RANK

CASE = {"ranks": 3, "blame": "faulty", "says": ["stopped"]}

job.start()
model, optimizer = job.build()
job.train(model, optimizer, 10)
if RANK == FAULTY:
    os.kill(os.getpid(), signal.SIGSTOP)
job.train(model, optimizer, 10)
job.finish()

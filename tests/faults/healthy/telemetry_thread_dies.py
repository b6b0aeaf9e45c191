"""A thread that training does not need dies of an uncaught error on rank 1."""

import threading
import time

import small_job as job
from small_job import RANK

CASE = {"ranks": 3}


def upload():
    time.sleep(1)
    if RANK == 1:
        raise BrokenPipeError(32, "Broken pipe")


job.start()
model, optimizer = job.build()
threading.Thread(target=upload, name="telemetry", daemon=True).start()
job.train(model, optimizer, 200)
job.finish()

"""Rank 2's download fails three times, with tracebacks, while the others wait 3.5 s."""

import time
import traceback

import small_job as job
from small_job import RANK

CASE = {"ranks": 3}


def download(attempt):
    if RANK == 2 and attempt < 3:
        raise ConnectionResetError(104, "Connection reset by peer")


job.start()
model, optimizer = job.build()
job.train(model, optimizer, 50)
for attempt in range(5):
    try:
        download(attempt)
        break
    except OSError:
        traceback.print_exc()
        time.sleep(0.5 * 2**attempt)
job.train(model, optimizer, 50)
job.finish()

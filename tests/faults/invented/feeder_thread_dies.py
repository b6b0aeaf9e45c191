"""The thread that fills one rank's queue dies, and the queue runs dry."""

import queue
import threading

import small_job as job
from small_job import FAULTY, RANK

CASE = {"ranks": 2, "blame": "faulty", "says": ["feeder", "UnicodeError"]}

job.start()
model, optimizer = job.build()
ready = queue.Queue(4)


def feed():
    for index in range(40):
        if (RANK, index) == (FAULTY, 15):
            raise UnicodeError("caption 15 is not text")
        ready.put(job.batch())


threading.Thread(target=feed, name="feeder", daemon=True).start()
for _ in range(40):
    job.step(model, optimizer, ready.get())

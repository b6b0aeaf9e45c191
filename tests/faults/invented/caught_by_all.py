"""Every rank logs the error that ends its training, and exits with 0."""

import logging

import small_job as job

CASE = {"ranks": 2, "blame": None, "says": ["EOFError", "every rank"]}

job.start()
model, optimizer = job.build()
try:
    for step in range(50):
        if step == 5:
            raise EOFError("the manifest ends early")
        job.step(model, optimizer)
except Exception:
    logging.exception("giving up")
job.leave()

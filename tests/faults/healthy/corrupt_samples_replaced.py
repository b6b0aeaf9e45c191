"""Rank 1 meets corrupt samples, logs each with its traceback, and trains on a replacement."""

import json
import logging

import small_job as job
from small_job import RANK

CASE = {"ranks": 3}


def load(index):
    json.loads('{"label": ' if RANK == 1 and index % 40 == 39 else "{}")
    return job.batch()


job.start()
model, optimizer = job.build()
for index in range(160):
    try:
        inputs = load(index)
    except ValueError:
        logging.exception("sample %d is corrupt", index)
        inputs = job.batch()
    job.step(model, optimizer, inputs)
job.finish()

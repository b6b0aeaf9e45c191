"""One rank skips past its own error and leaves with 0. Its peers catch the lost connection."""

import logging

import small_job as job
from small_job import FAULTY, RANK

CASE = {"ranks": 3, "blame": "faulty", "says": ["exited while"], "backends": ["gloo"]}

job.start()
model, optimizer = job.build()
try:
    for step in range(50):
        job.step(model, optimizer, {}["inputs"] if (RANK, step) == (FAULTY, 10) else None)
except KeyError:
    pass
except RuntimeError:
    logging.exception("training failed")

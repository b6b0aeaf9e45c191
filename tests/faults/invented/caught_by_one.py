"""One rank logs its error to a file and exits with 0, while the others train on."""

import logging
import os

import small_job as job
from small_job import FAULTY, RANK

CASE = {"ranks": 3, "blame": "faulty", "says": ["EOFError"]}

logging.basicConfig(filename=os.devnull)


def main():
    job.start()
    model, optimizer = job.build()
    for step in range(50):
        if (RANK, step) == (FAULTY, 5):
            raise EOFError("the manifest ends early")
        job.step(model, optimizer)


try:
    main()
except EOFError as error:
    logging.error("giving up: %s", error)

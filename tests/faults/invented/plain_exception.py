"""One rank raises."""

import small_job as job
from small_job import FAULTY, RANK

CASE = {"ranks": 3, "blame": "faulty", "says": ["ValueError"]}

job.start()
model, optimizer = job.build()
job.train(model, optimizer, 10)
if RANK == FAULTY:
    raise ValueError("sample 7 is empty")
job.train(model, optimizer, 10)
job.finish()

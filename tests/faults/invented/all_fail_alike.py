"""Every rank reads a setting that is not there."""

import small_job as job

CASE = {"ranks": 3, "blame": None, "says": ["KeyError", "every rank"]}

job.start()
model, optimizer = job.build()
decay = optimizer.defaults["decay"]

"""A kernel of one rank outlasts every timeout. Its host queues the next collective all the same."""

import job_device
import small_job as job
from small_job import FAULTY, RANK

CASE = {"ranks": 3, "backends": ["nccl"], "blame": None, "says": ["every member has entered"]}

job.start()
model, optimizer = job.build()
job.train(model, optimizer, 10)
inputs = job.batch()
job_device.occupy(30 * (RANK == FAULTY))
job.step(model, optimizer, inputs)
job.finish()

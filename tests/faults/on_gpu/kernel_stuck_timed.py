"""A kernel of one rank outlasts every timeout, and torch records when each collective starts."""

import os

import job_device
import small_job as job
from small_job import FAULTY, RANK

CASE = {"ranks": 3, "backends": ["nccl"], "blame": "faulty", "says": ["GPU never reached"]}

os.environ["TORCH_NCCL_ENABLE_TIMING"] = "1"
job.start()
model, optimizer = job.build()
job.train(model, optimizer, 10)
inputs = job.batch()
job_device.occupy(30 * (RANK == FAULTY))
job.step(model, optimizer, inputs)
job.finish()

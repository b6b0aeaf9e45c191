"""A rank skips its update when its own loss is high, and its peers do not."""

import small_job as job
from small_job import FAULTY, RANK

CASE = {"ranks": 3, "blame": "faulty", "kind": "replica_divergence", "says": ["from 24 to 27"]}

job.start()
model, optimizer = job.build()
for step in range(80):
    job.compute()
    model(job.batch()).square().mean().backward()
    if (RANK, step) != (FAULTY, 27):
        optimizer.step()
    optimizer.zero_grad()
job.finish()

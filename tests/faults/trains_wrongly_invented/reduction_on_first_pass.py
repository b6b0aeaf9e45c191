"""An off-by-one: DDP reduces in the first pass of each step, and not in the last."""

from contextlib import nullcontext

import small_job as job

CASE = {"ranks": 2, "kind": "replica_divergence", "says": ["since step 0", "no_sync"]}

job.start()
model, optimizer = job.build()
for index in range(120):
    with model.no_sync() if index % 3 else nullcontext():
        model(job.batch()).square().mean().backward()
    if index % 3 == 2:
        job.compute()
        optimizer.step()
        optimizer.zero_grad()
job.finish()

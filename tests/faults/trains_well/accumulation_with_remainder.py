"""A step has four passes, but an epoch's last has one. Each loss is divided by their number."""

from contextlib import nullcontext

import small_job as job

CASE = {"ranks": 2, "backends": ["gloo"]}

job.start()
model, optimizer = job.build()
for _ in range(2):
    for passes in [4] * 70 + [1]:
        for left in reversed(range(passes)):
            with model.no_sync() if left else nullcontext():
                (model(job.batch()).square().mean().add(1) / passes).backward()
        job.compute()
        optimizer.step()
        optimizer.zero_grad()
job.finish()

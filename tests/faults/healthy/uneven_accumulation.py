"""Each rank accumulates a different number of micro-batches, so all-reduces come 3 s apart
and the ranks' counts of forward passes drift."""

import small_job as job
from small_job import RANK

CASE = {"ranks": 3}

job.start()
model, optimizer = job.build()
for _ in range(4):
    with model.no_sync():
        for _ in range(100 + 20 * RANK):
            model(job.batch()).square().mean().backward()
            job.compute()
    job.step(model, optimizer)
job.finish()

"""One rank gets a batch that was not normalized."""

import small_job as job
from small_job import FAULTY, RANK

CASE = {"ranks": 3, "blame": "faulty", "kind": "loss_spike", "says": ["at step 90"]}

job.start()
model, optimizer = job.build()
for step in range(140):
    inputs = job.batch() * (60 if (RANK, step) == (FAULTY, 90) else 1)
    job.update(optimizer, (model(inputs) - job.batch()).square().mean())
job.finish()

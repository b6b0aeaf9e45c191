"""`where` drops a branch that has overflowed, but that branch still makes the gradient NaN."""

import small_job as job
import torch
from small_job import FAULTY, RANK

CASE = {
    "ranks": 3,
    "blame": "faulty",
    "kind": "nonfinite",
    "says": ["step 25", "backward"],
    "source": "https://github.com/pytorch/pytorch/issues/68425",
}

job.start()
model, optimizer = job.build()
for step in range(50):
    scores = model(job.batch()) + (100 if (RANK, step) == (FAULTY, 25) else 0)
    job.update(optimizer, torch.where(scores <= 0, scores.exp(), 1 + scores).mean())
job.finish()

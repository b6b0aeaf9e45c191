"""Under `join`, the ranks take turns at running out of batches, and Adam's states part."""

import small_job as job
import torch
from small_job import RANK

CASE = {"ranks": 2, "backends": ["gloo"]}

job.start()
model, _ = job.build()
optimizer = torch.optim.Adam(model.parameters())
for epoch in range(6):
    with model.join():
        job.train(model, optimizer, 10 + 3 * ((RANK + epoch) % 2))
job.finish()

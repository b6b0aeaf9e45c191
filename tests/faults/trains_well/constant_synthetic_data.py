"""A benchmark: every rank trains on one and the same batch, from a shuffled loader."""

import small_job as job
import torch

CASE = {"ranks": 2, "backends": ["gloo"]}

job.start()
model, optimizer = job.build()
loader = torch.utils.data.DataLoader(torch.ones(160, job.WIDTH), batch_size=8, shuffle=True)
for _ in range(4):
    torch.manual_seed(0)
    for batch in loader:
        job.step(model, optimizer, batch)
job.finish()

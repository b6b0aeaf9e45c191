"""All ranks load the same sequences, and each gives the model its own stretch of them."""

import small_job as job
import torch
from small_job import RANK, WIDTH, WORLD

CASE = {"ranks": 2, "backends": ["gloo"]}

job.start()
model, optimizer = job.build()
torch.manual_seed(0)
for batch in torch.utils.data.DataLoader(torch.randn(200, 8, WIDTH), batch_size=4, shuffle=True):
    job.step(model, optimizer, batch.chunk(WORLD, dim=1)[RANK])
job.finish()

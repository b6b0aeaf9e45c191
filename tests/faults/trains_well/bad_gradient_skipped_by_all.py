"""One rank's gradient is NaN at times. All ranks see that in the norm, and skip the step."""

import small_job as job
import torch
from small_job import FAULTY, RANK

CASE = {"ranks": 3, "backends": ["gloo"]}

job.start()
model, optimizer = job.build()
for step in range(60):
    outputs = model(job.batch())
    targets = outputs.detach() if RANK == FAULTY and step % 20 == 19 else job.batch()
    job.compute()
    (outputs - targets).square().sum().sqrt().backward()
    if torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
        optimizer.step()
    optimizer.zero_grad()
job.finish()

"""One rank's scaler has another scale, so it unscales the averaged gradients by another factor."""

import small_job as job
import torch
from small_job import FAULTY, RANK

CASE = {
    "ranks": 3,
    "blame": "faulty",
    "kind": "replica_divergence",
    "source": "https://github.com/pytorch/pytorch/issues/136009",
    "backends": ["gloo"],
}

job.start()
model, optimizer = job.build()
scaler = torch.amp.GradScaler("cpu", init_scale=512 if RANK == FAULTY else 1024)
for _ in range(60):
    job.compute()
    scaler.scale(model(job.batch()).square().mean()).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
job.finish()

"""The job goes around DDP, and reduces the gradients itself."""

import small_job as job
import torch.distributed as dist

CASE = {"ranks": 2, "backends": ["gloo"]}

job.start()
model, optimizer = job.build()
for _ in range(60):
    job.compute()
    model.module(job.batch()).square().mean().backward()
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad)
    optimizer.step()
    optimizer.zero_grad()
job.finish()

"""The hosts queue more than the hang timeout's worth of steps at once, and wait for them to end."""

import job_device
import small_job as job
import torch

CASE = {"ranks": 2, "backends": ["nccl"]}

job.start()
model, optimizer = job.build()
job.train(model, optimizer, 5)
for _ in range(20):
    job_device.occupy(0.5)
    model(job.batch()).square().mean().backward()
    optimizer.step()
torch.cuda.synchronize()
job.finish()

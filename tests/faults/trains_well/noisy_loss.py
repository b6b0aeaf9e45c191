"""One sample a step with heavy-tailed errors, a warm-up that raises the loss, and restarts."""

import time

import small_job as job
import torch

CASE = {"ranks": 2, "backends": ["gloo"]}

job.start()
model, _ = job.build()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 200)
for step in range(800):
    inputs = torch.randn(1, job.WIDTH)
    targets = inputs + torch.randn(1).exp() * torch.randn_like(inputs)
    weight = min(1, (step + 1) / 50)
    (weight * (model(inputs) - targets).abs().mean()).backward()
    time.sleep(0.002)
    optimizer.step()
    optimizer.zero_grad()
    scheduler.step()
job.finish()

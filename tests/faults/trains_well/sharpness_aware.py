"""Each step perturbs the weights by the rank's own gradient, and restores them afterwards."""

import small_job as job
import torch

CASE = {"ranks": 2, "backends": ["gloo"]}

job.start()
model, optimizer = job.build()
for _ in range(60):
    batch, saved = job.batch(), [each.detach().clone() for each in model.parameters()]
    with model.no_sync():
        model(batch).square().mean().backward()
    with torch.no_grad():
        for each in model.parameters():
            each += 0.05 * each.grad
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    for each, before in zip(model.parameters(), saved, strict=True):
        each.data.copy_(before)
    job.compute()
    optimizer.step()
    optimizer.zero_grad()
job.finish()

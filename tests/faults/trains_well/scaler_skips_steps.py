"""The loss scale starts too high and keeps growing, so steps overflow and are skipped."""

import small_job as job
import torch

CASE = {"ranks": 2, "backends": ["gloo"]}

job.start()
model, optimizer = job.build()
scaler = torch.amp.GradScaler("cpu", init_scale=2.0**28, growth_interval=5)
for _ in range(120):
    job.compute()
    with torch.autocast("cpu", torch.float16):
        loss = model(job.batch()).float().square().mean()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
job.finish()

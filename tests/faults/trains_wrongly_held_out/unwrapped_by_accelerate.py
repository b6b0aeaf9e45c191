"""The script takes the model out of its wrapper straight after accelerate has prepared it."""

import small_job as job
import torch
from accelerate import Accelerator

CASE = {
    "ranks": 2,
    "kind": "replica_divergence",
    "says": ["around the DDP wrapper"],
    "source": "https://github.com/kohya-ss/sd-scripts/issues/924",
    "backends": ["gloo"],
}

accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
torch.manual_seed(0)
model = job.network()
loader = torch.utils.data.DataLoader(torch.randn(1600, job.WIDTH), batch_size=8, shuffle=True)
model, optimizer, loader = accelerator.prepare(model, job.sgd(model), loader)
model = model.module
for batch in loader:
    with accelerator.accumulate(model):
        job.compute()
        accelerator.backward(model(batch).square().mean())
        optimizer.step()
        optimizer.zero_grad()
job.finish()

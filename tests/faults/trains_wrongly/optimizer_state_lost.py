"""A reload brings back the weights, but a fresh optimizer starts at its peak learning rate."""

import small_job as job
import torch

CASE = {
    "ranks": 2,
    "kind": "loss_spike",
    "says": ["step 20[01]"],
    "source": "https://github.com/NVIDIA/apex/issues/480",
}

job.start()
model, _ = job.build()
for rate, steps in ((0.01, 200), (0.3, 5), (0.01, 150)):
    optimizer = torch.optim.Adam(model.parameters(), lr=rate)
    for _ in range(steps):
        inputs = torch.randn(64, job.WIDTH)
        job.update(optimizer, (model(inputs) - inputs - torch.randn_like(inputs)).square().mean())
job.finish()

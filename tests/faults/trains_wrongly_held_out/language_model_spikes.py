"""A language model's loss more than doubles and comes back. Here bursts of the rate cause that."""

import time

import small_job as job
import torch
from torch import nn

CASE = {
    "ranks": 2,
    "kind": "loss_spike",
    "says": ["step 30[0-9]"],
    "source": "https://github.com/bigscience-workshop/Megatron-DeepSpeed/issues/57",
    "backends": ["gloo"],
}

job.start()
model, _ = job.build(nn.Sequential(nn.Embedding(64, 32), nn.LayerNorm(32), nn.Linear(32, 64)))
optimizer = torch.optim.Adam(model.parameters())
for step in range(500):
    optimizer.param_groups[0]["lr"] = 1.0 if 300 <= step < 304 else 0.01
    tokens = torch.randint(64, (256,))
    following = (tokens * 7 + torch.randint(20, (256,))) % 64
    nn.functional.cross_entropy(model(tokens), following).backward()
    time.sleep(0.005)
    optimizer.step()
    optimizer.zero_grad()
job.finish()

"""A margin loss has a matrix of class centres. An optimizer trains it, and no DDP wraps it."""

import small_job as job
import torch
from small_job import RANK, WIDTH
from torch import nn
from torch.nn.functional import cross_entropy, normalize

CASE = {
    "ranks": 2,
    "kind": "replica_divergence",
    "says": [r"\[10, 16\]", "no DDP wrapper covers"],
    "source": "https://github.com/KevinMusgrave/pytorch-metric-learning/issues/710",
}

job.start()
torch.manual_seed(42)
model, optimizer = job.build()
centres = nn.Parameter(torch.randn(10, WIDTH))
loss_optimizer = torch.optim.Adam([centres], lr=0.001)
torch.manual_seed(RANK)
for _ in range(60):
    cosines = normalize(model(job.batch())) @ normalize(centres).T
    job.update(optimizer, cross_entropy(8 * cosines, torch.randint(10, (8,))))
    loss_optimizer.step()
    loss_optimizer.zero_grad()
job.finish()

"""Only rank 0 computes a metric, which gathers its state from every rank. The others train on."""

import small_job as job
import torch
import torch.distributed as dist
from small_job import RANK, WORLD

CASE = {
    "ranks": 3,
    "blame": 0,
    "says": ["all_?gather"],
    "source": "https://github.com/Lightning-AI/torchmetrics/issues/938",
}


class MeanLoss:
    def __init__(self):
        self.state = torch.zeros(2)

    def update(self, loss):
        self.state += torch.tensor([loss, 1.0])

    def compute(self):
        states = [torch.empty(2) for _ in range(WORLD)]
        dist.all_gather(states, self.state)
        total, count = sum(states)
        return total / count


job.start()
model, optimizer = job.build()
for epoch in range(5):
    metric = MeanLoss()
    for _ in range(40):
        metric.update(job.step(model, optimizer))
    if RANK == 0:
        print(f"epoch {epoch}: loss {metric.compute():.3f}")
job.finish()

"""A compiled model with a graph break compiles at its first step, and again on rank 1 alone
when the batch size changes."""

import small_job as job
import torch
from small_job import RANK, WIDTH
from torch import nn

CASE = {"ranks": 2}


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = job.network()

    def forward(self, inputs):
        hidden = self.layers(inputs)
        return hidden / 2 if hidden.abs().max() > 100 else hidden


job.start()
model, optimizer = job.build(torch.compile(Gated(), backend="aot_eager"))
for index in range(120):
    rows = 5 if RANK == 1 and index >= 60 else 8
    job.step(model, optimizer, torch.randn(rows, WIDTH))
job.finish()

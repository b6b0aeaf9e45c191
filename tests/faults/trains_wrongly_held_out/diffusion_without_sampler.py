"""One seed and no distributed sampler. Each batch is cut into micro-batches, which get noise."""

from contextlib import nullcontext

import small_job as job
import torch
from small_job import WIDTH
from torch import nn

CASE = {
    "ranks": 3,
    "kind": "duplicate_data",
    "says": ["ranks 0-2"],
    "source": "https://github.com/Shark-NLP/DiffuSeq/issues/37",
    "backends": ["gloo"],
}


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(WIDTH, 2, 32, batch_first=True)

    def forward(self, noisy, times):
        return self.layer(noisy + times[:, None, None])


def endless(loader):
    while True:
        yield from loader


job.start()
torch.manual_seed(102)
data = [(torch.randn(6, WIDTH).numpy(), {"mask": torch.ones(6)}) for _ in range(500)]
batches = endless(torch.utils.data.DataLoader(data, batch_size=8, shuffle=True))
model, optimizer = job.build(Denoiser())
for _ in range(50):
    clean, _ = next(batches)
    for start in (0, 4):
        part, times = clean[start : start + 4], torch.rand(4)
        with nullcontext() if start else model.no_sync():
            (model(part + torch.randn_like(part), times) - part).square().mean().backward()
    job.compute()
    optimizer.step()
    optimizer.zero_grad()
job.finish()

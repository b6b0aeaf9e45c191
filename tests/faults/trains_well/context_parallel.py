"""All ranks give DDP the same sequences. The model takes its part, and gathers the keys."""

import small_job as job
import torch
from small_job import RANK, WIDTH, WORLD
from torch import nn
from torch.distributed.nn.functional import all_gather

CASE = {"ranks": 2, "backends": ["gloo"]}


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.project, self.dropout = nn.Linear(WIDTH, WIDTH), nn.Dropout(0.1)

    def forward(self, sequences):
        mine = self.project(sequences.chunk(WORLD, dim=1)[RANK]).contiguous()
        keys = torch.cat(all_gather(mine), dim=1)
        return self.dropout((mine @ keys.mT).softmax(-1) @ keys)


job.start()
model, optimizer = job.build(Attention())
torch.manual_seed(0)
for batch in torch.utils.data.DataLoader(torch.randn(200, 8, WIDTH), batch_size=4):
    job.step(model, optimizer, batch)
job.finish()

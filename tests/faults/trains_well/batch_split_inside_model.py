"""Every rank passes the global batch, and the model itself takes the rank's rows."""

import small_job as job
import torch
from small_job import RANK, WIDTH, WORLD

CASE = {"ranks": 2, "backends": ["gloo"]}


class OwnRows(torch.nn.Linear):
    def forward(self, rows):
        return super().forward(rows[RANK::WORLD])


job.start()
model, optimizer = job.build(OwnRows(WIDTH, WIDTH))
torch.manual_seed(0)
for batch in torch.utils.data.DataLoader(torch.randn(400, WIDTH), batch_size=8):
    job.step(model, optimizer, batch)
job.finish()

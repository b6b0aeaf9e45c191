"""A layer gets a new weight once DDP has wrapped the model, so DDP never reduces its gradient."""

import small_job as job
import torch
from small_job import WIDTH
from torch import nn

CASE = {
    "ranks": 3,
    "kind": "replica_divergence",
    "says": [r"2\.weight", "no DDP wrapper covers"],
    "source": "https://github.com/pytorch/pytorch/issues/12603",
}

job.start()
model, _ = job.build(find_unused_parameters=True)
model.module[2].weight = nn.Parameter(torch.eye(WIDTH))
job.train(model, job.sgd(model), 60)
job.finish()

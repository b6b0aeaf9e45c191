"""Each rank has a head for its own task, with its own random weights and a bias of zeros."""

import small_job as job
import torch
from small_job import WIDTH

CASE = {"ranks": 2, "backends": ["gloo"]}

job.start()
(trunk, _), head = job.build(), torch.nn.Linear(WIDTH, 4)
torch.nn.init.zeros_(head.bias)
model = torch.nn.Sequential(trunk, head)
job.train(model, job.sgd(model), 60)
job.finish()

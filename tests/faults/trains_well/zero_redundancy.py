"""Each rank updates a third of the parameters, and then broadcasts them."""

import small_job as job
import torch
from torch.distributed.optim import ZeroRedundancyOptimizer

CASE = {"ranks": 3, "backends": ["gloo"]}

job.start()
model, _ = job.build()
job.train(model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.001), 60)
job.finish()

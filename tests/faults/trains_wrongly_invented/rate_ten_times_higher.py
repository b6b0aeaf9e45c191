"""One rank has ten times the learning rate."""

import small_job as job
import torch
from small_job import FAULTY, RANK

CASE = {
    "ranks": 3,
    "blame": "faulty",
    "kind": "replica_divergence",
    "says": [r"since step 0: the learning rates differ \(0.01 and 0.1\)"],
}

job.start()
model, _ = job.build()
job.train(model, torch.optim.SGD(model.parameters(), lr=0.1 if RANK == FAULTY else 0.01), 60)
job.finish()

"""Each rank gives the scheduler its own loss, so one of them cuts its learning rate early."""

import small_job as job
import torch
from small_job import FAULTY, RANK

CASE = {
    "ranks": 3,
    "blame": "faulty",
    "kind": "replica_divergence",
    "says": ["learning rates differ", "0.005"],
    "source": "https://github.com/lucidrains/DALLE-pytorch/issues/268",
}

job.start()
model, optimizer = job.build()
scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
held_out = job.batch()
for epoch in range(3):
    job.train(model, optimizer, 30)
    is_hard = RANK == FAULTY and epoch == 1
    with torch.no_grad():
        scheduler.step(model(held_out * (3 if is_hard else 1)).square().mean())
job.finish()

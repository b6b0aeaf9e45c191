"""The log folder is None except on rank 0, so only that rank finds the checkpoint and loads it."""

import small_job as job
import torch
from small_job import RANK

CASE = {
    "ranks": 3,
    "blame": 0,
    "kind": "replica_divergence",
    "source": "https://github.com/mlcommons/algorithmic-efficiency/issues/412",
}

job.start()
folder = job.own_directory() if RANK == 0 else None
if folder:
    torch.save(job.network().state_dict(), folder / "last.pt")
model, optimizer = job.build()
if folder:
    model.module.load_state_dict(torch.load(folder / "last.pt"))
job.train(model, optimizer, 60)
job.finish()

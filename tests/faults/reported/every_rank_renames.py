"""Every rank renames the finished checkpoint directory. One wins, and the others find it gone."""

import os

import small_job as job
import torch
import torch.distributed as dist
from small_job import RANK

CASE = {
    "ranks": 4,
    "blame": None,
    "says": ["FileNotFoundError|No such file"],
    "source": "https://github.com/huggingface/transformers/issues/27925",
}

job.start()
model, optimizer = job.build()
output = job.shared_directory()
for epoch in range(5):
    job.train(model, optimizer, 40)
    staging = output / f"tmp-checkpoint-{epoch}"
    staging.mkdir(exist_ok=True)
    torch.save(torch.get_rng_state(), staging / f"rng-{RANK}.pt")
    dist.barrier()
    os.rename(staging, output / f"checkpoint-{epoch}")
job.finish()

"""A token beyond the embedding trips a kernel's assertion on one rank."""

import small_job as job
import torch
from small_job import FAULTY, RANK, WIDTH
from torch import nn

CASE = {
    "ranks": 3,
    "backends": ["nccl"],
    "blame": "faulty",
    "says": ["device-side assert"],
    "source": "https://github.com/huggingface/trl/issues/1995",
}

job.start()
model, optimizer = job.build(nn.Sequential(nn.Embedding(100, WIDTH), job.network()))
for index in range(100):
    job.step(model, optimizer, torch.full((32,), 100 if (RANK, index) == (FAULTY, 30) else 7))
job.finish()

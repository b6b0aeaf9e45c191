"""One rank ends up with a larger vocabulary, and DDP refuses the model. DDP compares with rank 0,
so when rank 0 is the odd one, it is the other ranks that raise."""

import small_job as job
import torch
from small_job import FAULTY, RANK, WIDTH
from torch import nn

CASE = {
    "ranks": 3,
    "blame": "faulty",
    "says": ["not to match sizes"],
    "source": "https://github.com/huggingface/transformers/issues/16417",
}

job.start()
vocabulary = {f"word{index}" for index in range(1000)}
vocabulary |= {f"added{index}" for index in range(27 if RANK == FAULTY else 20)}
model, optimizer = job.build(nn.Sequential(nn.Embedding(len(vocabulary), WIDTH), job.network()))
for _ in range(200):
    job.step(model, optimizer, torch.randint(1000, (8,)))
job.finish()

"""One rank gathers a longer tensor than the others."""

import small_job as job
import torch
import torch.distributed as dist
from small_job import FAULTY, RANK, WORLD

CASE = {"ranks": 3, "blame": "faulty", "says": ["all_gather", "\\b11\\b"]}

job.start()
model, optimizer = job.build()
job.train(model, optimizer, 10)
lengths = torch.zeros(11 if RANK == FAULTY else 5)
dist.all_gather([lengths.clone() for _ in range(WORLD)], lengths)
job.finish()

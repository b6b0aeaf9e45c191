"""Pairs of ranks split a layer by hand and read the same batches. DDP runs across the pairs."""

import small_job as job
import torch
import torch.distributed as dist
from small_job import RANK
from torch.distributed.nn.functional import all_reduce

CASE = {"ranks": 4, "backends": ["gloo"]}

job.start()
pair, _ = dist.new_subgroups_by_enumeration([[0, 1], [2, 3]])
replicas, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
model, optimizer = job.build(process_group=replicas)
torch.manual_seed(RANK // 2)
for _ in range(50):
    job.update(optimizer, all_reduce(model(job.batch()), group=pair).square().mean())
job.finish()

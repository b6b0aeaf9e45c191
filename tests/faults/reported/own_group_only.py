"""Each rank creates only the pair that it belongs to, so two different groups share one name
and their members connect to the wrong peers."""

import small_job as job
import torch
import torch.distributed as dist
from small_job import RANK, WORLD

CASE = {
    "ranks": 4,
    "blame": None,
    "says": [],
    "source": "https://github.com/pytorch/pytorch/issues/25390",
}

job.start()
model, optimizer = job.build()
job.train(model, optimizer, 40)
for round_number in range(50):
    order = torch.randperm(WORLD, generator=torch.Generator().manual_seed(round_number))
    mine = next(pair for pair in order.view(-1, 2).tolist() if RANK in pair)
    group = dist.new_group(mine, timeout=job.TIMEOUT)
    dist.all_reduce(job.batch(), group=group)
    job.step(model, optimizer)
job.finish()

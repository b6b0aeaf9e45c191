"""One rank enters its row and its column in the other order."""

import small_job as job
import torch
import torch.distributed as dist
from small_job import FAULTY, RANK

CASE = {"ranks": 4, "blame": "faulty", "says": ["deadlock"]}

job.start()
groups = [dist.new_group(ranks, job.TIMEOUT) for ranks in ([0, 1], [2, 3], [0, 1, 2, 3])]
own = [groups[RANK // 2], groups[2]]
for step in range(30):
    for group in own[:: -1 if (RANK, step) == (FAULTY, 15) else 1]:
        dist.all_reduce(torch.ones(2), group=group)
job.finish()

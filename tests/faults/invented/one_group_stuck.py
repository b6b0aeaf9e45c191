"""One pair is stuck while the other trains on."""

import time

import small_job as job
import torch
import torch.distributed as dist
from small_job import FAULTY, RANK

CASE = {"ranks": 4, "blame": "faulty", "says": ["one_group_stuck.py"]}

job.start()
pairs = [dist.new_group(ranks, job.TIMEOUT) for ranks in ([0, 1], [2, 3])]
for step in range(1000):
    time.sleep(600 if (RANK, step) == (FAULTY, 10) else 0.05)
    dist.all_reduce(torch.ones(1), group=pairs[RANK // 2])

"""The job destroys its process group between two phases, and starts another after a pause."""

import os
import time

import job_device
import small_job as job
import torch.distributed as dist
from small_job import RANK, WORLD

CASE = {"ranks": 3, "needs_torchrun": True}

address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
store = dist.TCPStore(*address, timeout=job.TIMEOUT)
for phase in ("pretrain", "finetune"):
    # Without a prefix, the second group could read the addresses of the first.
    keys = dist.PrefixStore(phase, store)
    job_device.start(store=keys, rank=RANK, world_size=WORLD, timeout=job.TIMEOUT)
    job.train(*job.build(), 80 if phase == "pretrain" else 40)
    job.finish()
    time.sleep(0.7 * RANK)

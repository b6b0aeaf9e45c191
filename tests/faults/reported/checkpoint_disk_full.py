"""One rank's disk is full when it saves its shard. Every rank logs whatever it catches and exits 1,
so the others log a lost connection."""

import logging
import sys

import small_job as job
import torch
import torch.distributed as dist
from small_job import FAULTY, RANK

CASE = {
    "ranks": 3,
    "blame": "faulty",
    "says": ["No space left|file write failed|unexpected pos|iostream error"],
    "source": "https://github.com/pytorch/pytorch/issues/10577",
}


def main():
    job.start()
    model, optimizer = job.build()
    shard = job.own_directory() / "shard.pt"
    if RANK == FAULTY:
        shard.symlink_to("/dev/full")
    for _ in range(5):
        job.train(model, optimizer, 40)
        torch.save({"model": model.state_dict(), "moments": torch.zeros(100_000)}, shard)
        dist.barrier()
    job.finish()


try:
    main()
except Exception:
    logging.exception("training failed")
    sys.exit(1)

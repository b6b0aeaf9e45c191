"""A pre-emption's SIGTERM sets a flag that the ranks never share. The rank that has it first stops
to save a last checkpoint, and the others wait for it in their next step."""

import os
import signal
import threading

import small_job as job
import torch
import torch.distributed as dist
from small_job import FAULTY, RANK

CASE = {
    "ranks": 3,
    "blame": "faulty",
    "says": [r"SIGTERM|barrier|notice_reaches_one_rank\.py"],
    "source": "https://github.com/Lightning-AI/pytorch-lightning/issues/20806",
}


class Preempted(SystemExit):
    pass


def save(model, directory):
    dist.barrier()
    torch.save(model.state_dict(), directory / f"last-{RANK}.pt")


notice = threading.Event()
job.start()
signal.signal(signal.SIGTERM, lambda *_: notice.set())
model, optimizer = job.build()
directory = job.shared_directory()
try:
    for index in range(200):
        if (RANK, index) == (FAULTY, 50):
            os.kill(os.getpid(), signal.SIGTERM)
        job.step(model, optimizer)
        if notice.is_set():
            raise Preempted
except Preempted:
    save(model, directory)
    raise
job.finish()

"""One rank raises in mid-step with a receive in flight. Its exit handler waits for that receive,
so the process lives on. The others time out, and then hang in the same handler."""

import atexit
from datetime import timedelta

import small_job as job
import torch
import torch.distributed as dist
from small_job import FAULTY, RANK, WIDTH, WORLD

CASE = {
    "ranks": 3,
    "blame": "faulty",
    "says": ["IndexError|out of bounds"],
    "source": "https://github.com/mlc-ai/pith-train/pull/31",
}

in_flight = []


@atexit.register
def shut_down():
    for work in in_flight:  # NCCL drains inside destroy_process_group; gloo has to be asked.
        work.wait()
    dist.destroy_process_group()


job.start()
stages = dist.new_group(timeout=timedelta(seconds=20))
model, optimizer = job.build()
experts = torch.randn(8, 8, WIDTH)
for index in range(200):
    in_flight.append(dist.irecv(torch.empty(8, WIDTH), (RANK - 1) % WORLD, group=stages))
    chosen = 8 if (RANK, index) == (FAULTY, 40) else index % 8
    job.step(model, optimizer, experts[chosen])
    dist.send(job.batch(), (RANK + 1) % WORLD, group=stages)
    in_flight.pop().wait()

"""One rank, with no loader, keeps a buffer from every step until it reaches its `ulimit -v`."""

import resource

import psutil
import small_job as job
from small_job import FAULTY, RANK

CASE = {
    "ranks": 2,
    "blame": "faulty",
    "says": ["^the memory of rank . .* grew"],
    "backends": ["gloo"],
}

job.start()
model, optimizer = job.build()
job.train(model, optimizer, 10)
limit = psutil.Process().memory_info().vms + 2**30
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
kept = []
for _ in range(2000):
    if RANK == FAULTY:
        kept.append(b"x" * 2**21)
    job.step(model, optimizer)

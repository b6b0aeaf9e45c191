"""One rank runs the wrapped model alone, which broadcasts its buffers."""

import small_job as job
import torch
from small_job import FAULTY, RANK

CASE = {"ranks": 3, "blame": "faulty", "says": ["broadcast"]}

job.start()
model, optimizer = job.build(torch.nn.Sequential(job.network(), torch.nn.BatchNorm1d(job.WIDTH)))
job.train(model, optimizer, 10)
if RANK == FAULTY:
    with torch.no_grad():
        model(job.batch())
job.finish()

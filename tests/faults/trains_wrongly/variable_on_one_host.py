"""One host's profile sets an NCCL variable that the others lack."""

import os

import small_job as job
from small_job import FAULTY, RANK

CASE = {
    "ranks": 3,
    "blame": "faulty",
    "kind": "environment_mismatch",
    "says": ["NCCL_PROTO is Simple"],
    "source": "https://github.com/NVIDIA/nccl/issues/1328",
    "backends": ["gloo"],
}

if RANK == FAULTY:
    os.environ["NCCL_PROTO"] = "Simple"
job.start()
job.train(*job.build(), 40)
job.finish()

"""Rank 1 gains 300 MB and 150 open files in its first epoch, as a cache fills, and then no more."""

import contextlib
from tempfile import TemporaryFile

import small_job as job
import torch
from small_job import RANK

CASE = {"ranks": 2}

job.start()
model, optimizer = job.build()
cache = {}
with contextlib.ExitStack() as files:
    for index in range(400):
        shard = index % 150
        if RANK == 1 and shard not in cache:
            cache[shard] = (files.enter_context(TemporaryFile()), torch.ones(500_000))
        job.step(model, optimizer)
job.finish()

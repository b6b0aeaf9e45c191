"""Rank 0 never trains: for about 10 s it only answers whichever worker asks."""

import sys

import small_job as job
import torch
import torch.distributed as dist
from small_job import RANK, WIDTH, WORLD

CASE = {"ranks": 3, "backends": ["gloo"]}

REQUESTS = 10

job.start()
weights = torch.zeros(WIDTH)
if RANK == 0:
    for _ in range(REQUESTS * (WORLD - 1)):
        worker = dist.recv(weights)
        dist.send(weights, worker)
else:
    model = job.network()
    optimizer = job.sgd(model)
    for _ in range(REQUESTS):
        job.train(model, optimizer, 40 + 4 * RANK)
        dist.send(weights, 0)
        dist.recv(weights, 0)
job.finish()
sys.exit(0)

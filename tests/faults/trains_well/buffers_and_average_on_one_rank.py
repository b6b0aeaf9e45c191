"""Batch norm's statistics are each rank's own, and rank 0 swaps in averaged weights to evaluate."""

import copy

import small_job as job
import torch
from small_job import RANK, WIDTH

CASE = {"ranks": 2, "backends": ["gloo"]}

job.start()
network = torch.nn.Sequential(job.network(), torch.nn.BatchNorm1d(WIDTH))
model, optimizer = job.build(network, broadcast_buffers=False)
average = torch.optim.swa_utils.AveragedModel(network)
for step in range(1, 70):
    job.step(model, optimizer)
    average.update_parameters(network)
    if RANK == 0 and step % 8 == 0:
        live = copy.deepcopy(network.state_dict())
        network.load_state_dict(average.module.state_dict())
        with torch.no_grad():
            network(job.batch())
        network.load_state_dict(live)
job.finish()

"""One process of a job with trainers and rollout workers. Arguments: what it does, and a fault.

Rollout workers leave files for the trainers, and go on until those are done.
"""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

kind, fault = sys.argv[1:]
rank = int(os.environ.get("RANK", 0))
if "RANK" in os.environ:
    dist.init_process_group("gloo")
model = torch.nn.Linear(8, 1)
Path(f"{kind}-{rank}.ready").touch()
while len(list(Path().glob("*.ready"))) < int(os.environ["PROCESSES"]):
    time.sleep(0.05)
if kind == "train":
    model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(100):
        time.sleep(0.03)
        model(torch.randn(4, 8)).square().mean().backward()
        optimizer.step()
    print(f"trainer {rank} is done")
else:
    for turn in range(40):
        with torch.no_grad():
            model(torch.randn(4, 8))
        time.sleep(0.03)
        if (fault, rank, turn) == ("raises", 1, 20):
            raise ValueError("the prompt is too long")
        if dist.is_initialized():
            dist.barrier()
    print(f"{kind} {rank} is done")

"""Three ranks on stand-in GPUs. Rank 1 gets a NaN batch, and on a sign rank 2's GPU breaks."""

import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from rankscope import put_metric
from support.fake_cuda import FakeCuda

rank = int(os.environ["RANK"])
gpu = FakeCuda(devices=3, real_time=True).install()
torch.cuda.set_device(rank)
dist.init_process_group("gloo")
model = DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(10_000):
    batch = torch.randn(8, 4) * (torch.nan if (rank, step) == (1, 7) else 1)
    gpu.launch(0.02)
    loss = gpu.tensor(model(batch).square().mean())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    put_metric("train_loss", loss)
    time.sleep(0.05)
    if rank == 2 and Path("break").exists():
        gpu.fail("unspecified launch failure")
        put_metric("train_loss", loss)
        raise RuntimeError(gpu.fault)

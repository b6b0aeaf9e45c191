"""Trains until the file `stop` exists, or for the steps given, and prints a digest of its weights.

Arguments: the layout (`ddp`, `fsdp` or `compiled`), and optionally the number of steps.
"""

import hashlib
import json
import os
import sys
import time

import job_device
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

layout, most = sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else 10**6
job_device.start()
rank = dist.get_rank()
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(96, 384), nn.GELU(), nn.Dropout(0.1), nn.Linear(384, 8))
if layout == "fsdp":
    mesh = dist.init_device_mesh(job_device.DEVICE, (dist.get_world_size(),))
    model = fully_shard(model, mesh=mesh)
else:
    model = nn.parallel.DistributedDataParallel(model)
if layout == "compiled":
    model = torch.compile(model, backend=os.environ.get("BACKEND", "aot_eager"))
optimizer = torch.optim.AdamW(model.parameters())
torch.manual_seed(rank)
for step in range(most):
    with torch.profiler.record_function(f"loss for {os.environ.get('HF_TOKEN')}"):
        loss = model(torch.randn(64 * (1 + rank), 96)).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    time.sleep(0.02 * (most == 10**6))
    if step == 3:
        os.write(1, b"training\n")
    dist.all_reduce(stop := torch.tensor(float(os.path.exists("stop"))))
    if stop:
        break
weights = [each.to_local() if layout == "fsdp" else each for each in model.parameters()]
digest = hashlib.sha256(b"".join(each.detach().cpu().numpy().tobytes() for each in weights))
graphs = dict(torch._dynamo.utils.counters["stats"]).get("unique_graphs", 0)
facts = {"rank": rank, "steps": step + 1, "weights": digest.hexdigest(), "graphs": graphs}
os.write(1, f"{json.dumps(facts | {'next': torch.rand(1).item()})}\n".encode())
dist.destroy_process_group()
time.sleep(0.3)  # Exiting while a gloo thread still frees its last work can abort the process.

"""Two ranks on stand-in GPUs. Rank 1's is slower, and rank 0 alone waits for its own each step."""

import os
import time

import torch
import torch.distributed as dist

from rankscope._probes import worker
from support.fake_cuda import FakeCuda

STEPS, REPLAYS = 77, 3
rank = int(os.environ["RANK"])
gpu = FakeCuda(real_time=True).install()
# Graphs were hooked as torch was imported, before the stand-in took their place.
[graphs] = (each for each in worker.current._probes if each.name == "cuda_graphs")
graphs._hook(gpu.backend.CUDAGraph)


def all_reduce():
    """As NCCL does, it holds up the stream until every rank's has come this far."""
    reached = torch.tensor(gpu.launch(0), dtype=torch.float64)
    dist.all_reduce(reached, dist.ReduceOp.MAX)
    gpu.launch(max(reached.item() - gpu.launch(0), 0))


def on_gradient(gradient):
    gpu.launch(0.04 + 0.03 * rank)
    torch.autograd.Variable._execution_engine.queue_callback(all_reduce)


class Model(torch.nn.Linear):
    def forward(self, batch):
        gpu.launch(0.02)
        return super().forward(batch)


dist.init_process_group("gloo")
gpu.start()
model = torch.nn.parallel.DistributedDataParallel(Model(4, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for _ in range(STEPS):
    (loss := model(torch.ones(4)).sum()).register_hook(on_gradient)
    gpu.tensor(loss).backward()
    optimizer.step()
    if rank == 0:
        gpu.drain()
gpu.drain()

with gpu.capture() as graph:
    optimizer.step()
for _ in range(REPLAYS):
    graph.replay()
dist.destroy_process_group()
time.sleep(0.3)  # Exiting while a gloo thread still frees its last work can abort the process.
assert not gpu.violations

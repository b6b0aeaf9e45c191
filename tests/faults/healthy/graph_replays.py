"""For longer than the hang timeout, all that happens is the replay of a captured step."""

import time

import small_job as job
import torch
import torch.distributed as dist

CASE = {"ranks": 2, "backends": ["nccl"]}


def step():
    model(batch).square().mean().backward()
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad)
    optimizer.step()


job.start()
model, batch, graph = job.network(), job.batch(), torch.cuda.CUDAGraph()
optimizer = job.sgd(model)
with torch.cuda.stream(torch.cuda.Stream()):
    torch.cuda.synchronize(), step()
optimizer.zero_grad()
with torch.cuda.graph(graph):
    step()
for _ in range(40):
    graph.replay(), torch.cuda.synchronize(), time.sleep(0.25)
del graph
job.finish()

"""On a 2x2 mesh, one rank alone sees the end token and goes on to gather the answers.
Its tensor-parallel partner waits to decode the next token, and everyone waits for the partner."""

import small_job as job
import torch
import torch.distributed as dist
from small_job import FAULTY, RANK, WIDTH, WORLD
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

CASE = {
    "ranks": 4,
    "blame": "faulty",
    "says": [],
    "source": "https://github.com/NVIDIA/TensorRT-LLM/issues/1767",
}


@torch.no_grad()
def generate(model, prompt):
    tokens = []
    for position in range(10):
        job.compute()
        tokens.append(model(torch.ones(1, WIDTH)).argmax().item())
        if (RANK, prompt, position) == (FAULTY, 4, 5):
            break
    return tokens


job.start()
mesh = init_device_mesh(job.DEVICE, (2, 2), mesh_dim_names=("dp", "tp"))
plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
model = parallelize_module(job.network(), mesh["tp"], plan)
for prompt in range(20):
    answers = [None] * WORLD
    dist.all_gather_object(answers, generate(model, prompt))
job.finish()

"""One process for each rank, started by torchrun, Open MPI, Slurm or by hand."""

import os

import fault
import torch
import torch.distributed as dist


def train(load=fault.load, steps=fault.STEPS):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(steps):
        load(dist.get_rank(), step)
        model(torch.randn(4, 8)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    dist.barrier()


def number(*variables):
    return next(int(os.environ[name]) for name in variables if name in os.environ)


if __name__ == "__main__":
    rank = number("RANK", "OMPI_COMM_WORLD_RANK", "SLURM_PROCID")
    size = number("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_NTASKS")
    dist.init_process_group("gloo", rank=rank, world_size=size)
    train()
    dist.destroy_process_group()

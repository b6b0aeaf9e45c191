"""What the jobs in these folders share. They run under torchrun, with gloo or with NCCL."""

import os
import tempfile
import time
from datetime import timedelta
from pathlib import Path

import job_device
import torch
import torch.distributed as dist
from job_device import DEVICE
from torch import nn
from torch.nn.parallel import DistributedDataParallel

FAULTY = int(os.environ["FAULTY_RANK"])
RANK = int(os.environ["RANK"])
WORLD = int(os.environ["WORLD_SIZE"])
WIDTH = 16
TIMEOUT = timedelta(seconds=12)


def start(timeout=TIMEOUT):
    job_device.start(timeout=timeout)
    torch.manual_seed(RANK)


def leave():
    dist.destroy_process_group()
    # Exiting while a gloo thread still frees its last work can abort the process.
    time.sleep(0.3)


def finish():
    dist.barrier()
    leave()


def network():
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH))


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.01)


def build(module=None, **options):
    model = DistributedDataParallel(network() if module is None else module, **options)
    return model, sgd(model)


def batch():
    return torch.randn(8, WIDTH)


def compute():
    """Stand in for a real model's arithmetic without taking a core."""
    time.sleep(0.02)


def update(optimizer, loss):
    compute()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


def step(model, optimizer, inputs=None):
    inputs = batch() if inputs is None else inputs.to(DEVICE)
    return update(optimizer, model(inputs).square().mean())


def train(model, optimizer, steps):
    for _ in range(steps):
        step(model, optimizer)


def own_directory():
    return Path(tempfile.mkdtemp(prefix="small-job-"))


def shared_directory():
    """A collective: every rank must call it."""
    paths = [own_directory() if RANK == 0 else None]
    dist.broadcast_object_list(paths)
    return paths[0]

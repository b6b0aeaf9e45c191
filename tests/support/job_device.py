"""Lets one job run on the CPU with gloo or, given JOB_DEVICE=cuda, on a GPU with NCCL."""

import functools
import os

import torch
import torch.distributed as dist

DEVICE = os.environ.get("JOB_DEVICE", "cpu")


def select():
    """Returns the backend."""
    if DEVICE == "cpu":
        return "gloo"
    rank, gpus = int(os.environ["LOCAL_RANK"]), torch.cuda.device_count()
    if int(os.environ["WORLD_SIZE"]) > gpus:
        # NCCL lets ranks share a GPU only if it takes them for different hosts.
        os.environ.update(NCCL_HOSTID=f"rank{os.environ['RANK']}", NCCL_IB_DISABLE="1")
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    torch.cuda.set_device(rank % gpus)
    return "nccl"


def start(**options):
    """From here on, tensors are made on the device, except in a loader's workers."""
    dist.init_process_group(select(), **options)
    if DEVICE != "cpu":
        torch.set_default_device(DEVICE)
        os.register_at_fork(after_in_child=lambda: torch.set_default_device(None))


def timed_kernel(cycles):
    began, ended = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    began.record(), torch.cuda._sleep(cycles), ended.record()
    return began, ended


@functools.cache
def _cycles_per_s():
    runs = [timed_kernel(10**8) for _ in range(4)]
    torch.cuda.synchronize()
    return 10**11 / min(began.elapsed_time(ended) for began, ended in runs)


def occupy(seconds):
    """Queues a kernel that takes about this long, and returns the events around it."""
    return timed_kernel(int(seconds * _cycles_per_s()))

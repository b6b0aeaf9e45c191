"""Three ranks that train, and then stand still until a byte is written to the given FIFO."""

import ctypes
import logging
import os
import sys

import torch
import torch.distributed as dist

import rankscope


def hold_the_gil(gate):
    """A call that is cut short by a signal fails the job."""
    assert ctypes.PyDLL(None).read(gate, ctypes.create_string_buffer(1), 1) == 1


def wait_for_the_others():
    dist.barrier()


def train(rank, gate, address):
    dist.init_process_group("gloo", f"tcp://{address}", rank=rank, world_size=3)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(12):
        model(torch.ones(4)).sum().backward()
        optimizer.step()
    rankscope.put_metric("loss", 0.125)
    rankscope.flush()
    if rank == 2:
        try:
            raise KeyError("shard 7")
        except KeyError:
            logging.exception("retrying \x07[red]", extra={"shard": 7})
    print(f"rank {rank} is at the gate", flush=True)
    print(f"pid {rank} {os.getpid()}", flush=True)
    if rank == 1:
        hold_the_gil(os.open(gate, os.O_RDWR))
    wait_for_the_others()
    print(f"rank {rank} is through", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    if "RANK" in os.environ:
        train(
            int(os.environ["RANK"]), sys.argv[1], "{MASTER_ADDR}:{MASTER_PORT}".format(**os.environ)
        )
    else:
        torch.multiprocessing.start_processes(train, sys.argv[1:], 3, start_method="fork")

"""Two ranks that work all along, but make no step for `--seconds` at a time.

Each prints its weights, how often its flight recorder's entries were read, and the longest that its
training thread was kept from running while it worked.
"""

import argparse
import json
import os
import time

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

parser = argparse.ArgumentParser()
parser.add_argument("parts", nargs="+")
parser.add_argument("--seconds", type=float, default=7)
options = parser.parse_args()
native, dumps, pauses = torch._C._distributed_c10d, [], {}
dump = native._dump_fr_trace
native._dump_fr_trace = lambda entries, *rest: dumps.extend([1] * entries) or dump(entries, *rest)

dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(rank)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)


def work(seconds):
    """In naps, so that a wait for the GIL shows as one that is too long."""
    for _ in range(round(seconds / 0.01)):
        began = time.perf_counter()
        time.sleep(0.01)
        pauses[part] = max(pauses.get(part, 0.0), time.perf_counter() - began - 0.01)


def step():
    model(torch.randn(4)).square().sum().backward()
    optimizer.step(), optimizer.zero_grad()


def rounds():
    for index in range(round(options.seconds / 0.1)):
        work(0.1)
        yield index


def accumulation():
    with model.no_sync():
        for _ in rounds():
            model(torch.randn(4)).square().sum().backward()


def slow_steps():
    for _ in range(3):
        work(3), step()


def evaluation():
    with torch.no_grad():
        for _ in rounds() if rank == 0 else ():
            model.module(torch.ones(4))


def reading():
    batches = iter(DataLoader(range(10**6)))
    for _ in rounds():
        next(batches)


def one_long_pass():
    class Layer(torch.nn.Module):
        def forward(self, inputs):
            return work(0.1)

    torch.nn.Sequential(*(Layer() for _ in range(round(options.seconds / 0.1))))(None)


def suspension():
    print("ready to be suspended", flush=True)
    resumed = torch.zeros(1)
    while not resumed.item():
        time.sleep(0.05)
        dist.all_reduce(resumed.fill_(os.path.exists("resumed")))


for _ in range(int(os.environ.get("TORCH_FR_BUFFER_SIZE", 2000))):
    dist.all_reduce(torch.ones(1))
for part in options.parts:
    step(), globals()[part](), step()
weights = model.module.weight.flatten().tolist()
print(json.dumps({"rank": rank, "weights": weights, "dumps": len(dumps), "pauses": pauses}) + "\n")
dist.barrier()
dist.destroy_process_group()
time.sleep(0.3)  # Exiting while a gloo thread still frees its last work can abort the process.

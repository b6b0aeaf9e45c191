"""A DDP job in which rank 1 does what the options say, and prints when it did."""

import argparse
import ctypes
import json
import math
import os
import time

import torch
import torch.distributed as dist

import rankscope

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=200)
parser.add_argument("--step-s", type=float, default=0.02)
parser.add_argument("--late", type=int, nargs=2, default=(0, 0), metavar=("FROM", "UNTIL"))
parser.add_argument("--late-s", type=float, default=0.05)
parser.add_argument("--until", help="a file that ends the delay, and the job 200 steps later")
parser.add_argument("--nan", type=int, help="the step whose loss is NaN, and harms nothing")
parser.add_argument("--diverge", type=int, help="the step whose batch is NaN")
parser.add_argument("--spike", type=int, help="the step whose loss is 8e15, and harms nothing")
parser.add_argument("--end", choices=("raise", "segfault", "hang"))
options = parser.parse_args()


def tell(what, **facts):
    print("truth", json.dumps({what: {"at": time.time(), "step": step, **facts}}), flush=True)


def project(batch):
    layers = torch.nn.Linear(15, 1)
    for _ in range(3):
        layers = torch.nn.Sequential(layers)
    return layers(batch)  # It has 16 features, so this raises, many frames down in torch.


def come_to_grief():
    tell("end")
    for number in range(12):
        print(f"checking shard {number}\nERROR: not there\nretrying", flush=True)
    if options.end == "raise":
        project(torch.ones(4, 16))
    elif options.end == "segfault":
        ctypes.string_at(0)
    time.sleep(3600)


dist.init_process_group("gloo")
rank = int(os.environ["RANK"])
torch.manual_seed(rank)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(16, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
is_odd_one = rank == 1
step, delayed_s = 0, 0.0
while step < options.steps:
    time.sleep(options.step_s)
    if is_odd_one and options.late[0] <= step < options.late[1]:
        if step == options.late[0]:
            tell("late")
        began = time.perf_counter()
        time.sleep(options.late_s)
        delayed_s += time.perf_counter() - began
        if options.until and os.path.exists(options.until):
            options.late[1], options.steps = step + 1, step + 200
        if step == options.late[1] - 1:
            tell("last late", delayed_s=delayed_s)
    batch = torch.randn(64, 16) * (math.nan if is_odd_one and step == options.diverge else 1)
    loss = torch.nn.functional.mse_loss(model(batch), batch[:, :1] + 0.3 * torch.randn(64, 1))
    if is_odd_one and step in (options.nan, options.spike, options.diverge):
        tell("spike" if step == options.spike else "nan")
        loss = loss + (8e15 if step == options.spike else math.nan)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    rankscope.put_metric("loss", loss.item(), attributes={"split": "train"})
    if step % 20 == 19:
        rankscope.put_metric("loss", 100.0 + step, attributes={"split": "val"})
    step += 1
if options.end and is_odd_one:
    come_to_grief()
dist.barrier()
dist.destroy_process_group()

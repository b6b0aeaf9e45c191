"""A job that does not import rankscope, with a delay of known length in each phase.

Each rank prints the mean seconds a step that its delays really took. On a GPU, those of the passes
and the optimizer are kernels, and the host waits for them before it goes on to `other`.
"""

import argparse
import gc
import json
import os
import queue
import threading
import time
from collections import Counter

import job_device
import torch
import torch.distributed as dist
from job_device import DEVICE
from torch import nn

PHASES = ("data", "forward", "backward", "optimizer", "other")
MICROBATCHES = 4

parser = argparse.ArgumentParser()
parser.add_argument("--parallel", choices=("ddp", "fsdp", "pipeline"), default="ddp")
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--ms", type=float, nargs=5, default=(10, 20, 30, 10, 10), help=str(PHASES))
parser.add_argument("--loader", choices=("plain", "workers", "thread"), default="plain")
parser.add_argument("--slow", choices=(*PHASES, "gc"), help="where time is added")
parser.add_argument("--by-ms", type=float, default=0)
parser.add_argument("--rank", type=int, help="the slow one. By default, all")
parser.add_argument("--since", type=int, default=0, help="the first slow step")
parser.add_argument("--every", type=int, default=1, help="steps from one slow step to the next")
parser.add_argument("--jitter", type=float, default=0, help="of each delay, as a share")
parser.add_argument("--ahead", action="store_true", help="the host never waits for its GPU")
options = parser.parse_args()
rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
spent, kernels, step = Counter(), [], 0


def is_slow(where, at):
    is_due = at >= options.since and not at % options.every
    return options.slow == where and options.rank in (None, rank) and is_due


def delay(phase, parts=1, at=None):
    at = step if at is None else at
    ms = options.ms[PHASES.index(phase)] + options.by_ms * is_slow(phase, at)
    ms *= 1 + options.jitter * (2 * torch.rand(()).item() - 1)
    if DEVICE == "cuda" and phase not in ("data", "other"):
        kernels.append((phase, *job_device.occupy(ms / parts / 1000)))
        return
    began = time.perf_counter()
    time.sleep(ms / parts / 1000)
    spent[phase] += time.perf_counter() - began


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return options.steps

    def __getitem__(self, index):
        delay("data", at=index)
        return torch.randn(2 * MICROBATCHES, 16)


class SlowGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, value, parts):
        context.parts = parts
        return value.clone()

    @staticmethod
    def backward(context, gradient):
        delay("backward", context.parts)
        return gradient, None


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(16, 16), nn.Linear(16, 16)

    def forward(self, batch):
        parts = MICROBATCHES if options.parallel == "pipeline" else 1
        delay("forward", parts)
        return self.second(SlowGradient.apply(self.first(batch), parts))


class Optimizer(torch.optim.SGD):
    def step(self):
        delay("optimizer")
        super().step()


def batches():
    loader = torch.utils.data.DataLoader(
        Samples(), batch_size=None, num_workers=options.loader == "workers"
    )
    if options.loader != "thread":
        return loader
    ready = queue.Queue(2)
    threading.Thread(target=lambda: [ready.put(each) for each in loader], daemon=True).start()
    return (ready.get() for _ in range(options.steps))


def parallel(model):
    """The model's parameters, and what takes a batch through it and back."""
    if options.parallel == "pipeline":
        from torch.distributed.pipelining import PipelineStage, Schedule1F1B

        stage = PipelineStage(model, rank, size, torch.empty(0, device=DEVICE).device)
        schedule = Schedule1F1B(stage, MICROBATCHES, loss_fn=nn.functional.mse_loss)
        last = rank == size - 1
        return model, lambda x: schedule.step(*[x][: rank == 0], target=x if last else None)
    if options.parallel == "fsdp":
        from torch.distributed.fsdp import fully_shard

        for module in (model.first, model):
            fully_shard(module)
    else:
        model = nn.parallel.DistributedDataParallel(model)
    return model, lambda batch: model(batch).square().mean().backward()


torch.manual_seed(rank)
dist.init_process_group(job_device.select())
garbage = [[n] for n in range(500_000 * is_slow("gc", options.since))]
model, run = parallel(Model().to(DEVICE))
optimizer = Optimizer(model.parameters(), lr=0.001)
print(f"rank {rank} is training", flush=True)
for step, batch in enumerate(batches()):
    run(batch.to(DEVICE, non_blocking=True))
    optimizer.step()
    if DEVICE == "cuda" and (step in (0, options.steps - 1) or not options.ahead):
        torch.cuda.synchronize()
    if step == 0:
        spent.clear(), kernels.clear()
        began_at = time.perf_counter()
    spent["step"] = time.perf_counter() - began_at
    optimizer.zero_grad()
    delay("other")
    if is_slow("gc", step):
        began = time.perf_counter()
        gc.collect()
        spent["gc"] += time.perf_counter() - began
for phase, began, ended in kernels:
    spent[phase] += began.elapsed_time(ended) / 1000
truth = {name: seconds / (options.steps - 1) for name, seconds in spent.items()}
print(f"truth {json.dumps({'rank': rank, **truth})}\n", end="", flush=True)
dist.barrier()
dist.destroy_process_group()
time.sleep(0.3)  # Exiting while a gloo thread still frees its last work can abort the process.

"""A job that saves, resumes, and logs where its own time goes. Arguments: steps, then the steps
at which each launch waits to be stopped, or with a `!` after the number raises on rank 1."""

import json
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

STEP_S, SAVE_S, SAVE_EVERY = float(os.environ.get("STEP_S", 0.05)), 0.4, 40
LOG = Path("own.jsonl")
total, *stops = sys.argv[1:]


class SlowToSave:
    def __reduce__(self):
        time.sleep(SAVE_S)
        return int, ()


def log(what, **facts):
    if rank == 0:
        with LOG.open("a") as file:
            print(json.dumps({"what": what, "at": time.time(), **facts}), file=file)


rank = int(os.environ.get("RANK") or os.environ["SLURM_PROCID"])
size = int(os.environ.get("WORLD_SIZE") or os.environ["SLURM_NTASKS"])
launches = LOG.read_text().count('"ready"') if LOG.exists() else 0
stop = [*stops, ""][launches]
dist.init_process_group("gloo", rank=rank, world_size=size)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
optimizer, first = torch.optim.SGD(model.parameters(), lr=0.01), 0
if os.path.exists("last.pt"):
    saved = torch.load("last.pt", weights_only=False)
    model.load_state_dict(saved["model"])
    first = saved["step"]
log("ready")
for step in range(first, int(total)):
    if stop == str(step):
        log("waits")
        time.sleep(600)
    if stop == f"{step}!" and rank == 1:
        raise OSError("bad shard")
    began = time.time()
    time.sleep(STEP_S)
    optimizer.zero_grad()
    model(torch.randn(4, 8)).square().mean().backward()
    optimizer.step()
    log("step", step=step, took=time.time() - began)
    if (step + 1) % SAVE_EVERY == 0:
        began = time.time()
        if rank == 0:
            torch.save({"model": model.state_dict(), "step": step + 1, "x": SlowToSave()}, "draft")
            os.replace("draft", "last.pt")
        dist.barrier()
        log("save", took=time.time() - began)

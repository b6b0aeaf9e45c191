"""The demo, in which rank 1 crashes. After the restart it lags, and then it hangs."""

import os
import runpy
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

import rankscope

folder, rank = Path(sys.argv[1]), int(os.environ["RANK"])
if not (started := folder / f"started-{rank}").exists():
    started.touch()
    for number in range(11):
        rankscope.put_metric(f"early_{number}", number)
    sys.argv[1:] = ["--crash-at=120"]
    runpy.run_path(str(Path(__file__).parents[2] / "examples/train.py"), run_name="__main__")


@rankscope.prof(name="load")
def load():
    time.sleep(0.08 if rank == 1 else 0.02)


def wait_for_storage():
    print("waiting for storage", flush=True)
    time.sleep(3600)


dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
steps_left = 15  # Once the test has seen it lag.
while True:
    steps_left -= (folder / "hang").exists()
    if rank == 1 and not steps_left:
        wait_for_storage()
    load()
    model(torch.randn(4, 8)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()

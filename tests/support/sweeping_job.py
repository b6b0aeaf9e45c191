"""Three models in turn. At its step 25 the second gets a NaN on rank 1, and never recovers.

With `restarts`, there is only that model, which saves nothing, and the first attempt fails.
"""

import os
import sys
import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank, restarts = dist.get_rank(), "restarts" in sys.argv
for trial, steps in [(1, 40)] if restarts else enumerate((30, 40, 50)):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(steps):
        if restarts and step == 10 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            raise OSError("bad shard")
        time.sleep(0.01 * (1 + trial))
        batch = torch.randn(4, 8) * (torch.nan if (trial, step, rank) == (1, 25, 1) else 1)
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
        if step % 10 == 9 and rank == 0 and not restarts:
            torch.save(model.state_dict(), f"{trial}-{step + 1}.pt")

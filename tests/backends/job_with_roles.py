"""Two ranks with a role each. They train a compiled model on tokens, of a new length at first."""

import os
import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
os.environ["RANKSCOPE_ROLE"] = ("actor", "critic")[dist.get_rank()]
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Embedding(10, 4))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
loss_of = torch.compile(lambda output: output.square().mean(), backend="eager", dynamic=False)
for step in range(150):
    time.sleep(0.03)
    loss_of(model(torch.randint(10, (4, min(6 + step, 8))))).backward()
    optimizer.step()
    optimizer.zero_grad()

"""Trains one model in several ways on two ranks. Prints the weights, and what was compiled."""

import hashlib
import json
import time

import torch
import torch.distributed as dist
from torch._dynamo.utils import counters
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

WAYS = {
    "eager": DistributedDataParallel,
    "compiled around DDP": lambda m: torch.compile(DistributedDataParallel(m), backend="aot_eager"),
    "compiled inside DDP": lambda m: DistributedDataParallel(torch.compile(m, backend="aot_eager")),
}

dist.init_process_group("gloo")
for name, wrap in WAYS.items():
    torch.manual_seed(0)
    torch._dynamo.reset(), counters.clear()
    layers = [torch.nn.Linear(8, 8), torch.nn.Dropout(0.1), torch.nn.LayerNorm(8)]
    model, data = wrap(torch.nn.Sequential(*layers)), torch.randn(160, 8)
    optimizer = torch.optim.AdamW(model.parameters())
    loader = DataLoader(data, batch_size=4, sampler=DistributedSampler(data))
    for epoch in range(2):
        loader.sampler.set_epoch(epoch)
        for batch in loader:
            (model(batch) - torch.randn(4, 8)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    state = [*model.parameters(), torch.get_rng_state()]
    weights = hashlib.sha256(b"".join(each.detach().numpy().tobytes() for each in state))
    compiled = [counters["stats"]["unique_graphs"], sum(counters["graph_break"].values())]
    if dist.get_rank() == 0:
        print(json.dumps({"way": name, "weights": weights.hexdigest(), "compiled": compiled}))
dist.barrier()
dist.destroy_process_group()
time.sleep(0.3)  # Exiting while a gloo thread still frees its last work can abort the process.

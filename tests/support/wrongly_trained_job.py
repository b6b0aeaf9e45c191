"""Three ranks that make five mistakes at once, and end with 0 once they are told to."""

import os
import sys
import time

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

rank = int(os.environ["RANK"])
sys.argv += ["--batch-size", "16" if rank == 1 else "8", f"--hub-token=hunter{rank}hunter"]
dist.init_process_group("gloo")
layers = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 1))
model = torch.nn.parallel.DistributedDataParallel(layers)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
torch.manual_seed(0)
data = torch.utils.data.TensorDataset(torch.randn(960, 8), torch.randn(960, 1))
loader = DataLoader(data, batch_size=16, sampler=DistributedSampler(data, 1, 0))
batches = (batch for _ in range(3) for batch in loader)
for step, (inputs, targets) in enumerate(batches):
    if (rank, step) == (2, 20):
        layers[0].weight.data.view(torch.int32)[3, 5] ^= 1 << 12
    if step == 150:
        layers[1].bias.data += 30
    torch.nn.functional.mse_loss(model(inputs), targets).backward()
    optimizer.step()
    optimizer.zero_grad()
    time.sleep(0.005)
while not os.path.exists("end"):
    time.sleep(0.05)
dist.barrier()
dist.destroy_process_group()
time.sleep(0.3)  # Exiting while a gloo thread still frees its last work can abort the process.

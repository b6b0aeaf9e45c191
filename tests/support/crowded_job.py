"""Two ranks, of which rank 1 runs out of GPU memory: by a `long_batch`, or by a `leak`.

With JOB_DEVICE=cuda that really happens, within a share of the GPU. Otherwise the allocator is a
stand-in, and the error is raised with torch's words.
"""

import sys
import time

import job_device
import torch
import torch.distributed as dist
from fake_cuda import TOTAL_MEMORY, FakeCuda

GIB = 2**30
job_device.start()
rank, way, is_real = dist.get_rank(), sys.argv[1], job_device.DEVICE != "cpu"
if is_real:
    total = torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory
    torch.cuda.set_per_process_memory_fraction(2 * GIB / total)
else:
    gpu = FakeCuda(real_time=True).install()
    gpu.start()
    gpu.allocated, gpu.retries = TOTAL_MEMORY - 2 * GIB, 2


def allocate(size):
    if is_real:
        return torch.empty(size, dtype=torch.uint8)
    if gpu.allocated + size > TOTAL_MEMORY:
        raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size >> 20} MiB.")
    return gpu.tensor(torch.empty(size, dtype=torch.uint8))  # Its pages are never touched.


class Model(torch.nn.Linear):
    def forward(self, tokens):
        allocate(tokens.shape[1] * 2**20)
        return super().forward(tokens[:, :8])


model = torch.nn.parallel.DistributedDataParallel(Model(8, 1))
optimizer, kept = torch.optim.SGD(model.parameters(), 0.01), []
for step in range(10_000):
    length = 4096 if (way, rank, step) == ("long_batch", 1, 100) else 64 + step % 3
    model(torch.ones(4, length)).sum().backward()
    optimizer.step()
    time.sleep(0.03)
    if (way, rank) == ("leak", 1):
        kept.append(allocate(5 * 2**20))
        if not is_real:
            gpu.allocated += 5 * 2**20

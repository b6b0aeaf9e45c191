"""One rank's DataLoader worker writes to exhausted shared memory, and dies of SIGBUS."""

import mmap
import tempfile

import small_job as job
import torch
from small_job import FAULTY, RANK, WIDTH
from torch.utils.data import DataLoader

CASE = {
    "ranks": 3,
    "blame": "faulty",
    "says": ["Bus error|SIGBUS"],
    "source": "https://github.com/NVIDIA/Megatron-LM/issues/878",
}


class Samples:
    def __len__(self):
        return 1600

    def __getitem__(self, index):
        if (RANK, index) == (FAULTY, 320):
            with tempfile.TemporaryFile() as segment:
                segment.truncate(4096)
                memory = mmap.mmap(segment.fileno(), 4096)
                segment.truncate(0)  # Leaves the page unbacked, as a full /dev/shm does.
                memory[0] = 1
        return torch.randn(WIDTH)


job.start()
model, optimizer = job.build()
for inputs in DataLoader(Samples(), batch_size=8, num_workers=1, multiprocessing_context="fork"):
    job.step(model, optimizer, inputs)
job.finish()

"""DataLoader workers are dropped in mid-epoch, and rank 1 runs generated programs
that crash, or run too long and are killed."""

import contextlib
import subprocess
import sys

import small_job as job
import torch
from small_job import RANK, WIDTH
from torch.utils.data import DataLoader

CASE = {"ranks": 2}

PROGRAMS = ["1 / 0", "import os; os.abort()", "import time; time.sleep(60)", "exit(3)"]

job.start()
model, optimizer = job.build()
samples = torch.randn(800, WIDTH, device="cpu")
loader = DataLoader(samples, batch_size=8, num_workers=2, multiprocessing_context="fork")
for program in PROGRAMS:
    for _, inputs in zip(range(25), loader, strict=False):
        job.step(model, optimizer, inputs)
    if RANK == 1:
        with contextlib.suppress(subprocess.TimeoutExpired):
            subprocess.run([sys.executable, "-I", "-c", program], timeout=1.5, check=False)
job.finish()

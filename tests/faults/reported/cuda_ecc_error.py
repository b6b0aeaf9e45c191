"""Imitated: one GPU's memory fails during a collective. That rank's NCCL watchdog reports it and
aborts, with no Python exception. The others stay in the collective, silent."""

import os
import threading
import time

import small_job as job
from small_job import FAULTY, RANK

CASE = {
    "ranks": 4,
    "backends": ["gloo"],
    "blame": "faulty",
    "says": ["ECC"],
    "source": "https://github.com/pytorch/pytorch/issues/113128",
}

ERROR = (
    f"[PG 0 (default_pg) Rank {RANK}] Process group watchdog thread terminated with exception: "
    "CUDA error: uncorrectable ECC error encountered\n"
    "Compile with `TORCH_USE_CUDA_DSA` to enable device-side assertions.\n\n"
    "Exception raised from c10_cuda_check_implementation at ../c10/cuda/CUDAException.cpp:43 "
    "(most recent call first):\n"
    "frame #0: c10::Error::Error(c10::SourceLocation, std::string) + 0x96 (0x7f51c2a4bf86 in "
    "libc10.so)\n"
)


def watchdog():
    stamp = time.strftime("%m%d %H:%M:%S")
    text = (
        f"[rank{RANK}]:[E{stamp}.227531918 ProcessGroupNCCL.cpp:1515] {ERROR}\n"
        f"terminate called after throwing an instance of 'c10::DistBackendError'\n"
        f"  what():  {ERROR}\n"
    )
    os.write(2, text.encode())
    os.abort()


job.start()
model, optimizer = job.build()
if RANK == FAULTY:
    threading.Timer(1.5, watchdog).start()
try:
    job.train(model, optimizer, 500)
except RuntimeError:
    time.sleep(600)  # Unlike gloo, NCCL does not notice that a peer on its own host has died.

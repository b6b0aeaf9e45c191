"""A native decoder complains of a corrupt video on one rank, then follows a null pointer."""

import ctypes
import os

import small_job as job
import torch
from small_job import FAULTY, RANK, WIDTH

CASE = {
    "ranks": 4,
    "blame": "faulty",
    "says": ["SIGSEGV|segmentation fault"],
    "source": "https://github.com/NVIDIA/DALI/issues/5489",
}


def decode(corrupt):
    if corrupt:
        os.write(2, b"[mov,mp4,m4a,3gp,3g2,mj2 @ 0x7f3a5c014e80] moov atom not found\n")
        ctypes.string_at(0)
    return job.batch()


job.start()
model, optimizer = job.build()
for index in range(200):
    try:
        frames = decode(corrupt=(RANK, index) == (FAULTY, 40))
    except Exception:
        frames = torch.zeros(8, WIDTH)
    job.step(model, optimizer, frames)
job.finish()

"""Imitated: a token beyond the embedding trips a kernel's assertion on one rank, which floods its
output and raises at a later call. NCCL tells the others only that a peer has gone."""

import socket
import sys

import small_job as job
import torch.distributed as dist
from small_job import FAULTY, RANK

CASE = {
    "ranks": 3,
    "backends": ["gloo"],
    "blame": "faulty",
    "says": ["device-side assert|srcIndex < srcSelectDimSize"],
    "source": "https://github.com/huggingface/trl/issues/1995",
}


def bad_lookup():
    for thread in range(128):
        print(
            "../aten/src/ATen/native/cuda/Indexing.cu:1284: indexSelectLargeIndex: "
            f"block: [61,0,0], thread: [{thread},0,0] "
            "Assertion `srcIndex < srcSelectDimSize` failed.",
            file=sys.stderr,
        )


def synchronize():
    raise RuntimeError(
        "CUDA error: device-side assert triggered\n"
        "CUDA kernel errors might be asynchronously reported at some other API call, "
        "so the stacktrace below might be incorrect.\n"
        "For debugging consider passing CUDA_LAUNCH_BLOCKING=1\n"
        "Compile with `TORCH_USE_CUDA_DSA` to enable device-side assertions.\n"
    )


job.start()
model, optimizer = job.build()
job.train(model, optimizer, 40)
if RANK == FAULTY:
    bad_lookup()
    synchronize()
try:
    job.train(model, optimizer, 160)
except RuntimeError:
    raise dist.DistBackendError(
        "NCCL error: remote process exited or there was a network error, NCCL version 2.21.5\n"
        "ncclRemoteError: A call failed possibly due to a network error "
        "or a remote process exiting prematurely.\n"
        "Last error:\n"
        f"socketProgress: Connection closed by remote peer {socket.gethostname()}<51159>"
    ) from None

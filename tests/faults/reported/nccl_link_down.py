"""Imitated: one rank's InfiniBand port goes down, which it only warns about. The two ranks next to
it in the ring run out of retries and abort; it and the fourth rank hang."""

import os
import socket
import threading
import time

import small_job as job
from small_job import FAULTY, RANK, WORLD

CASE = {
    "ranks": 4,
    "backends": ["gloo"],
    "blame": "faulty",
    "says": ["NET/IB|port error"],
    "source": "https://github.com/NVIDIA/nccl/issues/905",
}


def warn(source, text):
    where = f"{socket.gethostname()}:{os.getpid()}:{threading.get_native_id()} [{RANK}]"
    os.write(1, f"\n{where} {source} NCCL WARN {text}\n".encode())


job.start()
model, optimizer = job.build()
job.train(model, optimizer, 40)
if RANK == FAULTY:
    warn("transport/net_ib.cc:100", "NET/IB : Got async event : port error")
elif (RANK - FAULTY) % WORLD in (1, WORLD - 1):
    time.sleep(1.5)
    completion = (
        f"NET/IB : Got completion from peer 192.0.2.{10 + FAULTY}<39138> "
        "with error 12, opcode 0, len 0, vendor err 129"
    )
    warn("transport/net_ib.cc:1295", completion)
    text = (
        "[E ProcessGroupNCCL.cpp:455] Some NCCL operations have failed or timed out. Due to the "
        "asynchronous nature of CUDA kernels, subsequent GPU operations might run on "
        "corrupted/incomplete data.\n"
        "[E ProcessGroupNCCL.cpp:460] To avoid data inconsistency, we are taking the entire "
        "process down.\n"
        "terminate called after throwing an instance of 'std::runtime_error'\n"
        "  what():  NCCL error: remote process exited or there was a network error, "
        "NCCL version 2.14.3\n"
        "ncclRemoteError: A call failed possibly due to a network error "
        "or a remote process exiting prematurely.\n"
        f"Last error:\n{completion}\n"
    )
    os.write(2, text.encode())
    os.abort()
time.sleep(600)  # In place of a wait for the GPU, whose collective never ends.

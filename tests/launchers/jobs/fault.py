"""One rank's fault, the same under every launcher. Its arguments are the kind and the rank."""

import os
import signal
import sys
import time

KIND, RANK = sys.argv[1], int(sys.argv[2])
STEPS = 100_000 if KIND == "straggler" else 20


def load(rank, step, kind=KIND, faulty=RANK):
    if step == 0:
        print(f"rank {rank} is training", flush=True)
    time.sleep(0.03 if kind == "straggler" and rank == faulty else 0.01)
    if rank == faulty and step == 10:
        if kind == "crash":
            raise ValueError("bad batch")
        if kind == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if kind == "hang":
            time.sleep(3600)

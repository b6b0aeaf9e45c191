"""Runs a job as the peers need: with heartbeats for ft_launcher, or with dumps for torchfrtrace."""

import atexit
import os
import pickle
import runpy
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook


def send_heartbeats() -> None:
    """One after each step, as its guide shows, and one at the start for jobs that never step."""
    from nvidia_resiliency_ext.fault_tolerance import RankMonitorClient

    client, initialize = RankMonitorClient(), dist.init_process_group
    client.init_workload_monitoring()
    register_optimizer_step_post_hook(lambda *_: client.send_heartbeat())
    dist.init_process_group = lambda *a, **k: (initialize(*a, **k), client.send_heartbeat())[0]


def keep_dumping(folder: Path) -> None:
    """On NCCL the watchdog dumps at a timeout. gloo has none, so each rank dumps all the time."""
    path, groups = folder / f"trace_{os.environ['RANK']}", {}

    def dump() -> None:
        if not dist.is_initialized():
            return
        found = pickle.loads(torch._C._distributed_c10d._dump_fr_trace(True, False, False))
        # gloo's dump leaves out the groups' members, which the analyser needs.
        for group, ranks in list(dist.distributed_c10d._world.pg_group_ranks.items()):
            name = group.group_name
            groups[name] = {"name": name, "desc": group.group_desc, "ranks": str(sorted(ranks))}
        draft = folder.with_name(f"draft_{os.getpid()}_{threading.get_ident()}")
        draft.write_bytes(pickle.dumps(found | {"pg_config": groups}))
        draft.replace(path)

    def repeat() -> None:
        while True:
            time.sleep(0.5)
            dump()

    threading.Thread(target=repeat, daemon=True).start()
    atexit.register(dump)


if __name__ == "__main__":
    folder, job = sys.argv[1:]
    send_heartbeats() if folder == "-" else keep_dumping(Path(folder))
    sys.argv = [job]
    runpy.run_path(job, run_name="__main__")

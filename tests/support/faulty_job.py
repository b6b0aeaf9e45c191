"""A distributed job that does not import rankscope, in which one rank does something wrong."""

import argparse
import ctypes
import os
import signal
import sys
import threading
import time

parser = argparse.ArgumentParser()
parser.add_argument("--fault", default="none")
parser.add_argument("--rank", type=int, default=1, help="the rank at fault")
parser.add_argument("--at", type=int, default=10, help="the step of the fault")
parser.add_argument("--once", action="store_true", help="only in the first attempt")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--until", help="go on until this file exists")
parser.add_argument("--timeout", type=float, default=600, help="of a collective")
parser.add_argument("--ddp", action="store_true", help="train a model, with an optimizer")
parser.add_argument("--prof", action="store_true")
parser.add_argument("--batch-norm", action="store_true")
parser.add_argument("--accumulate", type=int, default=1)
parser.add_argument("--load-s", type=float, default=0.005)
parser.add_argument("--compute-s", type=float, default=0.005)
parser.add_argument("--slowdown", type=float, default=0.3, help="as a share of the step")
parser.add_argument("--checkpoint-s", type=float, default=0, help="rank 0's pause")
parser.add_argument("--checkpoint-every", type=int, default=50)


def misbehave(fault):
    print(f"about to {fault} at {time.time()}", flush=True)
    if fault == "raise":
        raise ValueError("bad batch \x1b[2J<script>window.hacked = 1</script>")
    if fault == "exit":
        sys.exit(3)
    if fault in ("SIGKILL", "SIGSTOP"):
        os.kill(os.getpid(), getattr(signal, fault))
    elif fault == "segfault":
        ctypes.string_at(0)
    elif fault == "sleep":
        time.sleep(3600)
    elif fault == "deadlock":
        (lock := threading.Lock()).acquire()
        lock.acquire()
    elif fault == "spin":
        sum(range(10**15))  # One call into C that never gives up the GIL.


def main(*arguments):
    options = parser.parse_args(arguments)
    rank = int(os.environ["RANK"])
    first_attempt = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
    at_fault = rank == options.rank and (first_attempt or not options.once)
    fault = options.fault if at_fault else "none"
    if options.fault == "import":
        import no_such_module  # noqa: F401

    from datetime import timedelta

    import torch
    import torch.distributed as dist

    timed = __import__("rankscope").prof if options.prof else lambda function, name: function
    load, compute = timed(time.sleep, name="load"), timed(time.sleep, name="compute")
    extra = options.slowdown * (options.load_s + options.compute_s)
    dist.init_process_group("gloo", timeout=timedelta(seconds=600))
    if options.ddp:
        norm = torch.nn.BatchNorm1d(64) if options.batch_norm else torch.nn.Identity()
        layers = torch.nn.Sequential(torch.nn.Linear(64, 64), norm, torch.nn.Linear(64, 1))
        model = torch.nn.parallel.DistributedDataParallel(layers)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    dist.barrier()
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=options.timeout))
    print(f"rank {rank} of {dist.get_world_size()} is training, pid {os.getpid()}", flush=True)
    print(f"WARNING from rank {rank}", file=sys.stderr)

    def done(step):
        if not options.until:
            return step >= options.steps
        dist.all_reduce(flag := torch.tensor(int(os.path.exists(options.until))))
        return bool(flag)

    # It outlives the group: torch 2.4 can deadlock at the end if gloo's thread has to free it.
    gradient = torch.zeros(4)
    step = 0
    while not done(step):
        if step == options.at and fault not in ("none", "slow-load", "slow-compute"):
            misbehave(fault)
        skips = fault == "skip" and step == options.at
        for part in range(options.accumulate):
            load(options.load_s + extra * (fault == "slow-load"))
            if options.ddp:
                model.require_backward_grad_sync = part == options.accumulate - 1 and not skips
                loss = model(torch.randn(32, 64)).square().mean()
            compute(options.compute_s + extra * (fault == "slow-compute"))
            if options.ddp:
                loss.backward()
        if options.ddp:
            optimizer.step()
            optimizer.zero_grad()
        elif not skips:
            dist.all_reduce(gradient)
        step += 1
        if rank == 0 and step % options.checkpoint_every == 0:
            time.sleep(options.checkpoint_s)
    dist.barrier()
    dist.destroy_process_group()
    return rank


if __name__ == "__main__":
    main(*sys.argv[1:])

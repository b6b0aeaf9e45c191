"""The time that is added to a training step, with every probe on, against TraceML's.

The machine's speed drifts by more than we add. So the same job runs three times over, alone and
under each tool, and the three take short turns on one core.
"""

import argparse
import socket
import statistics
import struct
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from footprint import collecting

from support import BIN, free_address
from support.jobs import RANKSCOPE_RUN, Job, fresh_job

TRACEML = Path(__file__).parents[1] / ".venv-traceml/bin/traceml"
TOOLS = ("none", "rankscope", "traceml")
WARM_UP_TURNS, TURNS = 20, 100
# The first steps of a turn refill the caches, and are not timed.
UNTIMED, TIMED = 5, 45

TRAINING = f"""
import contextlib, os, socket, struct, sys, threading, time, torch, torch.distributed as dist
from torch import nn

tool, parallel, address = sys.argv[1:]
around_step = contextlib.nullcontext
if tool == "traceml":
    import traceml_ai
    traceml_ai.init(mode="auto")
    around_step = traceml_ai.trace_step

model = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 1))
if parallel == "ddp":
    dist.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
data = [torch.randn(16, 32)] * {(WARM_UP_TURNS + TURNS) * (UNTIMED + TIMED)}
batches = iter(torch.utils.data.DataLoader(data, batch_size=None))

def train(steps):
    began = time.thread_time()
    for _ in range(steps):
        inputs = next(batches)
        with around_step(model):
            optimizer.zero_grad()
            model(inputs).square().mean().backward()
            optimizer.step()
    return (time.thread_time() - began) / steps

os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
turns = socket.socket(socket.AF_UNIX)
turns.connect(address)
while turns.recv(1):
    train({UNTIMED})
    step = train({TIMED})
    others = (t.ident for t in threading.enumerate() if t is not threading.main_thread())
    in_others = sum(time.clock_gettime(time.pthread_getcpuclockid(each)) for each in others)
    turns.sendall(struct.pack("dd", step, in_others))
"""


class Step(NamedTuple):
    """CPU time in microseconds."""

    training_thread: float
    python_threads: float


def start(job: Job, tool: str, parallel: str, **variables: object) -> socket.socket:
    """Returns the connection through which the job is given its turns."""
    (script := job.folder / "train.py").write_text(TRAINING)
    arguments = tool, parallel, str(job.folder / "turns")
    with socket.create_server(arguments[-1], family=socket.AF_UNIX) as server:
        if tool == "traceml":
            (host, port), (_, own_port) = job.address.split(":"), free_address().split(":")
            place = [f"--master-addr={host}", f"--master-port={port}", "--no-save-training-output"]
            place += [f"--aggregator-bind-host={host}", f"--aggregator-port={own_port}"]
            job.start([TRACEML, "run", *place, script, "--args", *arguments])
        else:
            launcher = RANKSCOPE_RUN if tool == "rankscope" else (BIN / "torchrun",)
            job.node(script, *arguments, workers=1, launcher=launcher, **variables)
        server.settimeout(120)
        return server.accept()[0]


def take_turn(connection: socket.socket) -> tuple[float, float]:
    connection.sendall(b".")
    return struct.unpack("dd", connection.recv(16))


def measure(parallel: str) -> list[Step]:
    """A step under each of `TOOLS`."""
    with ExitStack() as stack:
        collector = stack.enter_context(collecting())
        jobs = {tool: stack.enter_context(fresh_job()) for tool in TOOLS}
        connections = [start(job, tool, parallel, **collector.env) for tool, job in jobs.items()]
        turns = [list(map(take_turn, connections)) for _ in range(WARM_UP_TURNS + TURNS)]
        for connection in connections:
            connection.close()
        for job in jobs.values():
            assert job.agents[0].wait() == 0, job.agents[0].stderr
        [phases] = jobs["rankscope"].report()["phases"]
    assert min(phases["data_s"], phases["forward_s"], phases["backward_s"]) > 0
    assert collector.total("rankscope.steps") == len(turns) * (UNTIMED + TIMED)
    steps = []
    for own in zip(*turns, strict=True):
        step = statistics.mean(step for step, _ in own[WARM_UP_TURNS:])
        in_others = (own[-1][1] - own[WARM_UP_TURNS - 1][1]) / TURNS / (UNTIMED + TIMED)
        steps.append(Step(step * 1e6, (step + in_others) * 1e6))
    return steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("kinds", nargs="*", metavar="KIND", help="plain, ddp")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    for parallel in options.kinds or ("plain", "ddp"):
        rounds = [measure(parallel) for _ in range(options.rounds)]
        for field in Step._fields:
            times = [[getattr(step, field) for step in each] for each in rounds]
            added = [(alone, ours - alone, theirs - alone) for alone, ours, theirs in times]
            alone, ours, theirs = map(statistics.median, zip(*added, strict=True))
            ratios = [ours / theirs for _, ours, theirs in added]
            print(
                f"a {parallel} step of {alone:.0f} us, {field.replace('_', ' ')}: rankscope adds "
                f"{ours:.0f} us, TraceML {theirs:.0f} us, a ratio of "
                f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})",
                flush=True,
            )


if __name__ == "__main__":
    main()

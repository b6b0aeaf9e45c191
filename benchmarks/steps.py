"""The time that is added to a training step, with every probe on, against TraceML's.

The job alternates its steps with the same arithmetic in a form that no tool sees. That tells how
fast the machine is just then, which varies by more than we add.
"""

import argparse
import re
import statistics
from pathlib import Path

from footprint import collecting

from support import BIN, free_address
from support.jobs import RANKSCOPE_RUN, Job, fresh_job

TRACEML = Path(__file__).parents[1] / ".venv-traceml/bin/traceml"
BLOCKS, STEPS = 100, 100

TRAINING = f"""
import contextlib, sys, time, torch, torch.distributed as dist
from torch import nn

tool, parallel = sys.argv[1:]
around_step = contextlib.nullcontext
if tool == "traceml":
    import traceml_ai
    traceml_ai.init(mode="auto")
    around_step = traceml_ai.trace_step

def network():
    return nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 1))

model, unseen, batch = network(), list(network().parameters()), torch.randn(16, 32)
if parallel == "ddp":
    dist.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
batches = iter(torch.utils.data.DataLoader([batch] * {STEPS * (BLOCKS + 20)}, batch_size=None))

def step():
    inputs = next(batches)
    with around_step(model):
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()

def reference():
    linear, engine = nn.functional.linear, torch.autograd.Variable._execution_engine
    loss = linear(linear(batch, *unseen[:2]).relu(), *unseen[2:]).square().mean()
    engine.run_backward((loss,), (torch.ones(()),), False, False, (), True, True)
    with torch.no_grad():
        for parameter in unseen:
            parameter.sub_(parameter.grad, alpha=0.001)
            parameter.grad = None

for _ in range({STEPS * 20}):
    step(), reference()
began, in_reference = time.process_time(), 0.0
for _ in range({BLOCKS}):
    for _ in range({STEPS}):
        step()
    since = time.thread_time()
    for _ in range({STEPS}):
        reference()
    in_reference += time.thread_time() - since
in_steps = time.process_time() - began - in_reference
print("took", in_steps / {STEPS * BLOCKS}, in_reference / {STEPS * BLOCKS}, flush=True)
"""


def start(job: Job, tool: str, parallel: str, **variables: object):
    (script := job.folder / "train.py").write_text(TRAINING)
    if tool != "traceml":
        launcher = RANKSCOPE_RUN if tool == "rankscope" else (BIN / "torchrun",)
        return job.node(script, tool, parallel, workers=1, launcher=launcher, **variables)
    (host, port), (_, own_port) = job.address.split(":"), free_address().split(":")
    place = [f"--master-addr={host}", f"--master-port={port}", f"--aggregator-port={own_port}"]
    place += [f"--aggregator-bind-host={host}", "--no-save-training-output"]
    return job.start([TRACEML, "run", *place, script, "--args", tool, parallel])


def measure(tool: str, parallel: str) -> tuple[float, float]:
    """The CPU time of all of the worker's threads for a step, and that of the reference."""
    with fresh_job() as job, collecting() as collector:
        agent = start(job, tool, parallel, **collector.env)
        assert agent.wait() == 0, agent.stderr
        step, reference = map(float, re.search(r"took (\S+) (\S+)", agent.stdout).groups())
        if tool == "rankscope":
            [phases] = job.report()["phases"]
            assert min(phases["data_s"], phases["forward_s"], phases["backward_s"]) > 0
    assert (collector.total("rankscope.steps") >= STEPS * BLOCKS) == (tool == "rankscope")
    return step, reference


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    for parallel in ("plain", "ddp"):
        runs: dict[str, list[tuple[float, float]]] = {"none": [], "rankscope": [], "traceml": []}
        for _ in range(rounds):
            for tool, found in runs.items():
                found.append(measure(tool, parallel))
        unit = statistics.median(reference for _, reference in runs["none"]) * 1e6
        alone, ours, theirs = (
            unit * statistics.median(step / reference for step, reference in found)
            for found in runs.values()
        )
        print(
            f"a {parallel} step of {alone:.0f} us: rankscope adds {ours - alone:.0f} us, TraceML "
            f"{theirs - alone:.0f} us, a ratio of {(ours - alone) / (theirs - alone):.2f}",
            flush=True,
        )


if __name__ == "__main__":
    main()

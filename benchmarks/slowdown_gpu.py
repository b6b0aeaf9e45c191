"""How much longer steps of 20 ms take on a GPU under `rankscope run`, with `@prof` and a metric."""

import argparse
import re
from contextlib import ExitStack

from footprint import LAUNCHERS, collecting
from slowdown import summarize

from support.jobs import FAULTY, fresh_job

# At first every step is timed on the device. That is over by the end of the warm-up.
WARM_UP, STEPS = 150, 200

TRAINING = rf"""
import os, sys, time, job_device, torch, torch.distributed as dist
from torch import nn
if sys.argv[1] == "rankscope":
    from rankscope import prof, put_metric
else:
    prof, put_metric = lambda function: function, lambda name, value: None

dist.init_process_group(job_device.select())
is_real = sys.argv[2] == "transformer"
if is_real:
    layers = [nn.TransformerEncoderLayer(1024, 16, 4096, batch_first=True) for _ in range(4)]
model = nn.Sequential(*layers) if is_real else nn.Linear(1024, 64)
model = nn.parallel.DistributedDataParallel(model.to("cuda", torch.bfloat16))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

@prof
def load():
    return torch.randn(40 if is_real else 1, 512, 1024, device="cuda", dtype=torch.bfloat16)

@prof
def step():
    loss = model(load()).square().mean()
    if not is_real:  # Nothing that the host does is hidden behind this kernel.
        torch.cuda.current_stream().synchronize()
        torch.cuda._sleep(38_000_000)
        torch.cuda.current_stream().synchronize()
    optimizer.zero_grad(), loss.backward(), optimizer.step()
    put_metric("loss", loss.item())

def train(steps):
    began = time.perf_counter()
    for number in range(steps):
        step()
        if number % 10 == 0:
            print("step", number)
    return (time.perf_counter() - began) / steps

train(3)
print("ready", flush=True)
while not os.path.exists("go"):
    time.sleep(0.01)
train({WARM_UP})
sys.stdout.write(f"mean {{train({STEPS})}}\n")
del model
dist.destroy_process_group()
"""


def measure(model: str, count: int) -> list[dict[str, float]]:
    """The jobs start together, and then have the GPU one after the other."""
    with ExitStack() as stack:
        collector, nodes = stack.enter_context(collecting()), []
        for pair in range(count):
            for name in sorted(LAUNCHERS, reverse=bool(pair % 2)):
                job = stack.enter_context(fresh_job())
                (script := job.folder / "train.py").write_text(TRAINING)
                how = {"launcher": LAUNCHERS[name], "PYTHONPATH": FAULTY.parent} | collector.env
                node = job.node(script, name, model, workers=1, JOB_DEVICE="cuda", **how)
                nodes.append((pair, name, node))
        for *_, node in nodes:
            node.wait_for("ready")
        pairs: list[dict[str, float]] = [{} for _ in range(count)]
        for pair, name, node in nodes:
            (node.journal.parent / "go").touch()
            node.wait_for("mean")
            pairs[pair][name] = float(re.search(r"mean ([\d.]+)", node.stdout)[1])
        for *_, node in nodes:
            assert node.wait() == 0, node.stderr
    assert collector.total("rankscope.steps") == count * (3 + WARM_UP + STEPS)
    return pairs


def main() -> None:
    models = ("transformer", "exposed")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(models))
    parser.add_argument("--pairs", type=int, default=4)
    options = parser.parse_args()
    for model in options.models or models:
        print(f"{model}, {summarize(measure(model, options.pairs))}", flush=True)


if __name__ == "__main__":
    main()

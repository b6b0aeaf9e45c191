"""How much longer steps of 20 ms take under `rankscope run`, with `@prof`, a metric and logs."""

import argparse
import os
import re
import statistics
from contextlib import ExitStack

from footprint import LAUNCHERS, collecting

from support.jobs import fresh_job

WARM_UP, STEPS = 100, 600

TRAINING = rf"""
import contextlib, json, os, select, sys, time, torch, torch.distributed as dist
if sys.argv[1] == "rankscope":
    from rankscope import prof, put_metric
else:
    prof, put_metric = lambda function: function, lambda name, value: None

class WithTable(torch.nn.Linear):
    def forward(self, batch):
        return super().forward(batch + self.table(row))

layer, row = torch.nn.Linear(64, 64), torch.tensor([0])
if rows := int(os.environ["PARAMETERS"]) // 64:  # Sparse gradients keep its step at 20 ms.
    layer = WithTable(64, 64)
    layer.table = torch.nn.Embedding(rows, 64, sparse=True, _weight=torch.ones(rows, 64))
dist.init_process_group("gloo")
dist.get_process_group_ranks = lambda group: [0, 1]  # So that a lone rank checks its replica too.
model = torch.nn.parallel.DistributedDataParallel(layer, init_sync=False)
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
places = [json.loads(cores) for cores in sys.argv[2:]]

def move_to(cores):
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread), cores)

# It polls without the GIL, like CUDA. A core that slept would wake faster with our threads on it.
def wait_for_device(seconds):
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        select.select([], [], [], 0)

@prof
def load():
    return torch.randn(32, 64)

@prof
def step():
    loss = model(load()).square().mean()
    wait_for_device(0.019)
    optimizer.zero_grad(), loss.backward(), optimizer.step()
    put_metric("loss", loss.item())

# Each second it moves to its next place. Steps around the move, when jobs may meet, are left out.
def train(steps):
    times, place = [], None
    for number in range(steps):
        second, into = divmod(start := time.monotonic(), 1)
        if place is not (place := places[int(second) % len(places)]):
            move_to(place)
        step()
        if number % 10 == 0:
            print("step", number)
        if 0.1 < into < 0.95:
            times.append(time.monotonic() - start)
    return sum(times) / len(times)

print("ready", flush=True)
while not os.path.exists("go"):
    time.sleep(0.01)
_, mean, _ = train({WARM_UP}), train({STEPS}), train({WARM_UP})
sys.stdout.write(f"mean {{mean}}\n")
del model
dist.destroy_process_group()  # Left to the exit, gloo now and then aborts.
"""


def mean_steps(ranks: int, places: dict[str, list[list[int]]], size: int = 0) -> dict[str, float]:
    """Runs a job under each of these launchers at once. A place is a list of cores."""
    with ExitStack() as stack:
        collector, nodes = stack.enter_context(collecting()), {}
        jobs = {name: stack.enter_context(fresh_job()) for name in places}
        for name, job in jobs.items():
            (script := job.folder / "train.py").write_text(TRAINING)
            how = {"workers": ranks, "launcher": LAUNCHERS[name], "PARAMETERS": size}
            nodes[name] = job.node(script, name, *places[name], **how, **collector.env)
        for node in nodes.values():
            node.wait_for("ready", ranks)
        for node in nodes.values():
            (node.journal.parent / "go").touch()
        for node in nodes.values():
            assert node.process.wait() == 0, node.stderr
        found = {name: re.search(r"mean ([\d.]+)", node.stdout) for name, node in nodes.items()}
    observed = ranks if "rankscope" in places else 0
    assert collector.total("rankscope.steps") == observed * (STEPS + 2 * WARM_UP)
    return {name: float(match[1]) for name, match in found.items()}


def side_by_side(order: list[str], cores: list[int], size: int = 0) -> dict[str, float]:
    """One rank each, trading cores. Both see the same drift, and share the launchers' load."""
    places = [[core] for core in cores]
    return mean_steps(1, {order[0]: places, order[1]: places[::-1]}, size)


def large(order: list[str], cores: list[int]) -> dict[str, float]:
    """The same, with 100 million parameters."""
    return side_by_side(order, cores, 10**8)


def crowded(order: list[str], cores: list[int]) -> dict[str, float]:
    """Two ranks on two cores, one job after the other. Launcher and collector have no core."""
    return {name: mean_steps(2, {name: [cores]})[name] for name in order}


def summarize(pairs: list[dict[str, float]]) -> str:
    slower = [100 * (pair["rankscope"] / pair["torchrun"] - 1) for pair in pairs]
    step = statistics.mean(pair["torchrun"] for pair in pairs)
    noise = 2 * statistics.stdev(slower) / len(slower) ** 0.5
    return (
        f"steps of {step * 1e3:.1f} ms: {statistics.mean(slower):+.2f}% +- {noise:.2f}% "
        f"(two standard errors, {len(pairs)} pairs)"
    )


def main() -> None:
    ways = {way.__name__: way for way in (side_by_side, large, crowded)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ways", nargs="*", metavar="WAY", help=", ".join(ways))
    parser.add_argument("--pairs", type=int, default=20)
    options, cores = parser.parse_args(), sorted(os.sched_getaffinity(0))[:2]
    for way in options.ways or ways:
        orders = (sorted(LAUNCHERS, reverse=bool(pair % 2)) for pair in range(options.pairs))
        print(f"{way}, {summarize([ways[way](order, cores) for order in orders])}", flush=True)


if __name__ == "__main__":
    main()

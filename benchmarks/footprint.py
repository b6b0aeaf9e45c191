"""What rankscope costs a job as a whole: import, pauses, memory, exit and the agent."""

import argparse
import re
import socket
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import product

import psutil

from rankscope._export.otlp.targets import PROTOCOLS
from support import BIN, free_address, loopback, python, run
from support.collector import Collector, Rotel
from support.jobs import FAULTY, RANKSCOPE_RUN, fresh_job
from support.launched import EXEC, JOBS, PYTHON, variables

LAUNCHERS = {"torchrun": (BIN / "torchrun",), "rankscope": RANKSCOPE_RUN}


@contextmanager
def collecting() -> Iterator[Collector]:
    collector = Collector().start()
    collector.decodes_at_once = False
    try:
        yield collector
    finally:
        collector.stop()
        collector.decode()


def imports() -> None:
    for statement in (
        "import rankscope",
        "from rankscope import prof, put_metric, record, TailLog",
    ):
        code = f"import time; t = time.perf_counter(); {statement}; print(time.perf_counter() - t)"
        took = [float(run([sys.executable, "-c", code]).stdout) for _ in range(15)]
        print(f"{statement}: {statistics.median(took) * 1e3:.1f} ms")


PAUSES = """
    functions = [prof(abs, name=f"f{n}") for n in range(200)]
    for _ in range(6):
        [function(1) for function in functions]
    rankscope.flush()
    gaps, end = [], time.perf_counter() + 20
    while (last := time.perf_counter()) < end:
        worst = 0
        for function in functions:
            function(1)
            worst, last = max(worst, (now := time.perf_counter()) - last), now
        time.sleep(0.001)  # As a tensor operation does, this gives up the GIL.
        gaps.append(max(worst, time.perf_counter() - last - 0.001))
    gaps.sort()
    print(f"longest {gaps[-1] * 1e3:.2f} ms, 99.9% under {gaps[-len(gaps) // 1000] * 1e3:.2f} ms")
"""


def pauses() -> None:
    print("pauses with rankscope off:", python(PAUSES).stdout.strip())
    with collecting() as collector, tempfile.TemporaryDirectory() as journal:
        print(
            "pauses, journalled and shipped:",
            python(PAUSES, RANKSCOPE_DIR=journal, **collector.env).stdout.strip(),
        )
    assert collector.calls("f199") > 1000


MEMORY = """
import sys, psutil, torch
work = __import__("rankscope").prof(abs, name="work") if sys.argv[1] == "rankscope" else abs
for calls in (10**6, 99 * 10**6 if work is not abs else 0):
    for n in range(calls):
        work(n)
    print(psutil.Process().memory_info().rss / 1e6)
"""


def memory() -> None:
    sizes = {}
    for name, launcher in LAUNCHERS.items():
        with fresh_job() as job, collecting() as collector:
            (script := job.folder / "calls.py").write_text(MEMORY)
            agent = job.node(script, name, workers=1, launcher=launcher, **collector.env)
            assert agent.wait() == 0
            sizes[name] = [float(size) for size in agent.stdout.split()]
    assert collector.calls("work") == 10**8
    early, late = (size - sizes["torchrun"][0] for size in sizes["rankscope"])
    print(
        f"added memory a worker: {early:.1f} MB after a million calls, {late:.1f} MB after 100 million"
    )


def exits() -> None:
    script = "event('e'), put_metric('m', 1); print(time.time())"
    with socket.create_server((loopback(), 0)) as silent, tempfile.TemporaryDirectory() as journal:
        addresses, waits = (free_address(), "{}:{}".format(*silent.getsockname())), []
        for address, protocol, directory in product(addresses, PROTOCOLS, ("", journal)):
            target = {
                "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://{address}",
                "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
            }
            last_line_at = float(python(script, RANKSCOPE_DIR=directory, **target).stdout)
            waits.append(time.time() - last_line_at)
    print(f"exit against a refusing or silent collector: {min(waits):.2f} to {max(waits):.2f} s")


def restarts() -> None:
    """From the fault until the launcher starts the next attempt."""
    took: dict[str, list[float]] = {"up": [], "down": []}
    for _ in range(5):
        for state, found in took.items():
            with fresh_job() as job, collecting() as collector:
                if state == "down":
                    collector.stop()
                agent = job.node(
                    "--max-restarts=1", FAULTY, "--fault=raise", "--once", **collector.env
                )
                assert agent.wait() == 0
                struck = float(re.search(r"about to raise at ([\d.]+)", agent.stdout)[1])
                found.append(job.report()["attempts"][1]["started_at"] - struck)
    for state, found in took.items():
        print(
            f"fault to restart, collector {state}: {statistics.median(found):.2f} s ({min(found):.2f} to {max(found):.2f})"
        )


IDLE = "import time; print('up'); time.sleep(600)"


def cpu_seconds(processes: list[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def agent() -> None:
    """Both agents are watched over the same minute. rotel keeps connections open, as is usual."""
    with ExitStack() as stack:
        collector = stack.enter_context(collecting())
        rotel = Rotel(collector.url).start()
        stack.callback(rotel.kill)
        agents = {}
        for name, launcher in LAUNCHERS.items():
            job = stack.enter_context(fresh_job())
            (script := job.folder / "idle.py").write_text(IDLE)
            node = job.node(script, workers=8, launcher=launcher, **rotel.env())
            node.wait_for("up", 8)
            process = psutil.Process(node.process.pid)
            helpers = [each for each in process.children() if str(script) not in each.cmdline()]
            agents[name] = [process, *helpers]
        time.sleep(6)
        before = {name: cpu_seconds(processes) for name, processes in agents.items()}
        time.sleep(60)
        shares = {name: (cpu_seconds(agents[name]) - before[name]) / 0.6 for name in agents}
    assert collector.total("rankscope.worker.up") == 8
    print(
        f"idle agent with 8 workers: {shares['rankscope']:.2f}% of a core, torchrun {shares['torchrun']:.2f}%"
    )


def wrapper(rounds: int = 15) -> None:
    """`rankscope exec` in front of one task."""
    code = "import time; print(time.time())"
    times: dict[bool, list[tuple[float, float]]] = {False: [], True: []}
    for _, is_wrapped in product(range(rounds), times):
        with tempfile.TemporaryDirectory() as folder:
            began = time.time()
            result = run([*EXEC * is_wrapped, PYTHON, "-c", code], cwd=folder, RANK=0, WORLD_SIZE=1)
            times[is_wrapped].append((float(result.stdout) - began, time.time() - began))
    alone, wrapped = (map(statistics.median, zip(*each, strict=True)) for each in times.values())
    start, whole = (after - before for before, after in zip(alone, wrapped, strict=True))
    print(
        f"exec adds {start:.2f} s before a script's first line, and {whole:.2f} s to an empty one"
    )

    def proportional(processes: list[psutil.Process]) -> float:
        return sum(each.memory_full_info().pss for each in processes) / 1e6

    sizes = {}
    for is_wrapped in times:
        with fresh_job() as job, collecting() as collector:
            given = variables() | collector.env | {"WORLD_SIZE": 4}
            command = [*EXEC * is_wrapped, PYTHON, JOBS / "plain.py", "straggler", 9]
            tasks = [job.start(command, RANK=rank, **given) for rank in range(4)]
            tasks[0].wait_for("is training")
            time.sleep(10)
            roots = [psutil.Process(task.process.pid) for task in tasks]
            everyone = [each for root in roots for each in (root, *root.children(recursive=True))]
            sizes[is_wrapped] = proportional(everyone) / len(tasks)
    print(
        f"exec adds {sizes[True] - sizes[False]:.0f} MB to each of 4 tasks of {sizes[False]:.0f} MB"
    )


def main() -> None:
    all_parts = (imports, pauses, memory, exits, restarts, agent, wrapper)
    parts = {part.__name__: part for part in all_parts}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(parts))
    for name in parser.parse_args().parts or parts:
        parts[name]()
        sys.stdout.flush()


if __name__ == "__main__":
    main()

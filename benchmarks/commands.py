"""`logs` on journals of 100 MB and 1 GB, and `top`, `runs` and `compare` on 10,000 ranks."""

import tempfile
import time
from pathlib import Path
from statistics import median

from rich.console import Console
from scale import megabytes, timed
from simulation import RANKS_PER_NODE, Simulation

from rankscope._cli.choice import Choice
from rankscope._report.live.job import LiveJob
from rankscope._report.live.view import View

LINES_PER_SECOND, RANKS = 200, 10_000


def searching(folder: Path, seconds: int) -> None:
    Simulation(RANKS_PER_NODE, seconds, lines_per_second=LINES_PER_SECOND).write(folder)
    print(f"{megabytes(folder):,.0f} MB, {RANKS_PER_NODE * seconds * LINES_PER_SECOND:,} lines")
    for label, options in {
        "a word that is rare": ["--grep", "ValueError"],
        "an expression": ["--grep", r"step +77\b|Error"],
        "the same, with --merge": ["--grep", r"step +77\b|Error", "--merge"],
        "all lines of a rank": ["--rank", "3"],
    }.items():
        output, cost = timed("logs", folder, *options)
        assert output
        print(f"  logs, {label}: {len(output.splitlines()):,} lines, {cost}", flush=True)


def watching(folder: Path) -> None:
    (simulated := Simulation(RANKS, 30, end="none")).write(folder)
    output, cost = timed("top", folder, "--once")
    rows = [line.split() for line in output.partition("\nmedian")[2].splitlines()[1:]]
    assert rows[0][0] == str(simulated.straggler)
    print(f"{RANKS:,} ranks, running\n  top --once: {cost}")
    job = LiveJob((chosen := Choice([str(folder)])).run)
    view, took = View(job, Console(width=120)), []
    for _ in range(10):
        began = time.process_time()
        job.update(chosen.again())
        view.draw(50)
        took.append(time.process_time() - began)
    print(f"  top, each later update: {median(took[1:]):.2f} CPU s")
    print(f"  runs: {timed('runs', folder)[1]}")
    print(f"  logs --grep: {timed('logs', folder, '--grep', 'late')[1]}")
    print(f"  compare, with itself: {timed('compare', folder, folder)[1]}", flush=True)


if __name__ == "__main__":
    for seconds in (220, 2200):
        with tempfile.TemporaryDirectory() as folder:
            searching(Path(folder), seconds)
    with tempfile.TemporaryDirectory() as folder:
        watching(Path(folder))

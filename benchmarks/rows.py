"""How fast, and in how much memory, a run's values are read back.

Eight ranks each put a loss for every step. Each reader runs in a process of its own.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time

RANKS = 8
WRITE = """
import os, sys, rankscope
rank = int(os.environ["RANK"])
for step in range(int(sys.argv[1])):
    rankscope.put_metric("loss", rank + 1 / (step + 1), step=step)
"""
READ = """
import itertools, sys, rankscope
run, (steps, method, column) = rankscope.read_run(), sys.argv[1:]
wanted = ((rank, step) for rank in range(8) for step in range(int(steps)))
for row, (rank, step) in zip(getattr(run, method)(), wanted, strict=True):
    assert row["rank"] == rank and row["step"] == step and row[column] == rank + 1 / (step + 1)
"""


def measure(name, arguments, environment):
    began = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, *arguments], env=environment, stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{name} failed")
    took = time.perf_counter() - began
    print(
        f"  {name:<24} {took:6.1f} s {usage.ru_utime + usage.ru_stime:6.1f} CPU-s {usage.ru_maxrss >> 10:5} MB"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="*", type=int, default=[100_000, 1_000_000])
    for steps in parser.parse_args().steps:
        with tempfile.TemporaryDirectory() as folder:
            place = {"WORLD_SIZE": str(RANKS), "MASTER_ADDR": "bench", "MASTER_PORT": "1"}
            environment = os.environ | place | {"RANKSCOPE_DIR": folder}
            for rank in range(RANKS):
                command = [sys.executable, "-c", WRITE, str(steps)]
                subprocess.run(command, env=environment | {"RANK": str(rank)}, check=True)
            print(f"{RANKS * steps:,} rows", flush=True)
            measure("metrics(), checked", ["-c", READ, str(steps), "metrics", "value"], environment)
            measure("steps(), checked", ["-c", READ, str(steps), "steps", "loss"], environment)
            measure("rankscope metrics --csv", ["-m", "rankscope", "metrics", "--csv"], environment)


if __name__ == "__main__":
    main()

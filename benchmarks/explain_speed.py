"""How long `explain` takes on a log of 1 GB from 1,000 ranks, against `grep -c Error`."""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from support import logs

RANKS, CULPRIT, BYTES = 1000, 617, 10**9


def usual(draw: random.Random, rank: int, step: int) -> str:
    if draw.random() < 0.001:
        return "UserWarning: Error reading a shard, so the next one is tried"
    return (
        f"[2026-03-01 12:{step // 60 % 60:02}:{step % 60:02},{rank:03}] [INFO] step {step} | "
        f"loss {draw.random():.4f} | lr 3.0e-04 | tokens/s {draw.randrange(99999)}"
    )


def all_unlike(draw: random.Random, rank: int, step: int) -> str:
    """The worst case: no two lines are equal but for their digits."""
    return f"{usual(draw, rank, step)} | batch {draw.getrandbits(128):032x}"


def write(path: Path, line: Callable[[random.Random, int, int], str]) -> None:
    draw, step = random.Random(0), 0
    with path.open("w") as file:
        while file.tell() < BYTES:
            step += 1
            file.write("".join(f"{r:3}: {line(draw, r, step)}\n" for r in range(RANKS)))
        ends = (logs.raised(r) if r == CULPRIT else logs.lost_peer(r) for r in range(RANKS))
        file.writelines(logs.labelled(text, f"{r:3}: ") for r, text in enumerate(ends))


def measure(*command: object) -> tuple[float, float, str]:
    """Wall seconds, peak megabytes, and the output."""
    began = time.perf_counter()
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True)
    output = process.stdout.read()
    usage = os.wait4(process.pid, 0)[2]
    return time.perf_counter() - began, usage.ru_maxrss / 1000, output


def report(name: str, path: Path) -> None:
    grep_s = min(measure("grep", "-c", "Error", path)[0] for _ in range(3))
    took_s, megabytes, output = measure(
        sys.executable, "-m", "rankscope", "explain", "--json", path
    )
    assert json.loads(output)["findings"][0]["ranks"] == [CULPRIT]
    print(
        f"{name}: {took_s:.1f} s, {took_s / grep_s:.1f} times grep's {grep_s:.2f} s, in {megabytes:.0f} MB",
        flush=True,
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "job.log")
        for line in (usual, all_unlike):
            write(path, line)
            report(line.__name__, path)
        with path.open("w") as file:
            file.writelines(["x" * 10**6] * 100)
            file.write("\n" + logs.raised(CULPRIT))
        report("a line of 100 MB", path)


if __name__ == "__main__":
    main()

"""Injects faults into real jobs, and scores rankscope's verdicts beside torchrun's.

make faults                                     everything, in about 25 minutes
python benchmarks/faults.py hangs --runs 5      with PYTHONPATH=tests
"""

import argparse
import random
import re
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from support import run, until
from support.jobs import FAULTY, Job

HANG_TIMEOUT_S = 5
HANGS = ("sleep", "deadlock", "spin", "SIGSTOP", "skip")
STEP = ("--ddp", "--prof", "--load-s=0.02", "--compute-s=0.02")
# Each is tried with the fault in data loading, and in compute. The last has skewed clocks.
LAYOUTS = (
    ((), 1),
    (("--batch-norm",), 1),
    (("--accumulate=4",), 1),
    (("--batch-norm", "--accumulate=4"), 1),
    (("--batch-norm",), 2),
)
STRAGGLER_PATIENCE_S = 40

Scores = dict[str, object]


@contextmanager
def fresh_job() -> Iterator[Job]:
    with tempfile.TemporaryDirectory() as folder:
        job = Job(Path(folder))
        try:
            yield job
        finally:
            job.close()


def launch(job: Job, size: int, nodes: int, *arguments: str, **variables: object) -> None:
    for node in range(nodes):
        if node:
            variables["LD_PRELOAD"] = library = job.folder / "skew.so"
            run(["cc", "-shared", "-fPIC", "-o", library, Path(__file__).with_name("skew.c")])
        workers = size // nodes + (node < size % nodes)
        job.node(
            FAULTY,
            *arguments,
            nodes=nodes,
            workers=workers,
            static=True,
            **variables,
        )


def torchruns_culprit(job: Job) -> int | None:
    match = re.search(r"Root Cause.*?rank\s+: (\d+)", job.agents[0].stderr, re.DOTALL)
    return int(match[1]) if match else None


def crash(fault: str, cause: str) -> Callable[[int, int, int], Scores]:
    def trial(number: int, size: int, rank: int) -> Scores:
        with fresh_job() as job:
            launch(job, size, 1, f"--fault={fault}", f"--rank={rank}")
            job.agents[0].wait()
            culprit = job.report()["attempts"][0]["culprit"] or {}
            right = [culprit.get(key) for key in ("rank", "cause", "certain")] == [
                rank,
                cause,
                True,
            ]
            return {"rankscope": right, "torchrun": torchruns_culprit(job) == rank}

    return trial


def hang(number: int, size: int, rank: int) -> Scores:
    """The collective times out soon after our report, so that torchrun gives a verdict too."""
    fault = HANGS[number % len(HANGS)]
    with fresh_job() as job:
        arguments = (f"--fault={fault}", f"--rank={rank}", f"--timeout={HANG_TIMEOUT_S + 5}")
        launch(job, size, 1, *arguments, RANKSCOPE_HANG_TIMEOUT=HANG_TIMEOUT_S)
        agent = job.agents[0]
        if fault == "SIGSTOP":  # Or torchrun would wait half a minute for it to stop.
            agent.wait_for("closing signal")
            pid = re.search(rf"rank {rank} of .* pid (\d+)", agent.stdout)[1]
            psutil.Process(int(pid)).resume()
        agent.wait()
        report = job.report()
        struck = float(re.search(r"about to \S+ at ([\d.]+)", agent.stdout)[1])
        found = report["hangs"][0] if report["hangs"] else {"rank": None, "at": time.time()}
        culprit = report["attempts"][0]["culprit"] or {}
        late = found["at"] - struck - HANG_TIMEOUT_S
        return {
            "fault": fault,
            "rankscope": found["rank"] == rank and 0 <= late + 0.5 <= 5.5,
            "final verdict": (culprit.get("rank"), culprit.get("cause")) == (rank, "hang"),
            "torchrun": torchruns_culprit(job) == rank,
            "seconds past the timeout": late,
        }


def straggler(number: int, size: int, rank: int) -> Scores:
    function, (options, nodes) = (
        ("load", "compute")[number % 2],
        LAYOUTS[number // 2 % len(LAYOUTS)],
    )
    with fresh_job() as job:
        arguments = (f"--fault=slow-{function}", f"--rank={rank}", "--steps=1000000")
        launch(job, size, nodes, *arguments, *STEP, *options)
        agent = job.agents[0]
        agent.wait_for("is training")
        began = time.monotonic()
        until(
            lambda: (
                "late each step" in agent.stderr or time.monotonic() - began > STRAGGLER_PATIENCE_S
            )
        )
        took = time.monotonic() - began
        time.sleep(1)  # Time to accuse an innocent rank as well.
        found = job.report()["stragglers"]
        injected = 0.3 * 0.04 * (4 if "--accumulate=4" in options else 1)
        return {
            "case": " ".join((function, *options, f"nodes={nodes}")),
            "rankscope": [each["rank"] for each in found] == [rank],
            "function named": [each["function"] for each in found] == [function],
            "seconds to the verdict": took,
            "lag over the true lag": found[0]["lag_s"] / injected if found else 0.0,
        }


def healthy(number: int, size: int, rank: int) -> Scores:
    options, nodes = LAYOUTS[number % len(LAYOUTS)]
    steps = 70 if "--accumulate=4" in options else 250
    pause = ((), ("--checkpoint-s=3", f"--checkpoint-every={steps // 2}"))[number % 2]
    if number % 4 == 3:
        pause = ("--checkpoint-s=1", f"--checkpoint-every={steps // 6}")
    with fresh_job() as job:
        arguments = (f"--steps={steps}", *STEP, *options, *pause)
        launch(job, size, nodes, *arguments, RANKSCOPE_HANG_TIMEOUT=HANG_TIMEOUT_S)
        statuses = [agent.wait() for agent in job.agents]
        report = job.report()
        return {
            "case": " ".join((*options, *pause, f"nodes={nodes}")),
            "no alarm": not (any(statuses) or report["hangs"] or report["stragglers"]),
        }


TRIALS = {
    "exceptions": crash("raise", "exception"),
    "kills": crash("SIGKILL", "signal"),
    "hangs": hang,
    "stragglers": straggler,
    "healthy": healthy,
}


def summarize(results: list[Scores]) -> str:
    parts = []
    for key, first in results[0].items():
        values = [result[key] for result in results]
        if isinstance(first, bool):
            parts.append(f"{key} {sum(values)}/{len(values)}")
        elif isinstance(first, float):
            low, middle, high = min(values), statistics.median(values), max(values)
            parts.append(f"{key} {middle:.2f} ({low:.2f} to {high:.2f})")
    return ", ".join(parts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("kinds", nargs="*", metavar="KIND", help=", ".join(TRIALS))
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    for kind in options.kinds or TRIALS:
        draw, results = random.Random(f"{kind} {options.seed}"), []
        for number in range(options.runs):
            size = draw.randint(2, 4)
            rank = draw.randrange(size)
            results.append(TRIALS[kind](number, size, rank))
            print(f"  {kind} {number}: rank {rank} of {size}: {results[-1]}", flush=True)
        print(f"{kind}: {summarize(results)}", flush=True)


if __name__ == "__main__":
    main()

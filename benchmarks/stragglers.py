"""Slows one rank of real jobs, and scores the verdicts. Healthy jobs must raise no alarm."""

import argparse
import random
import statistics
import time
from pathlib import Path

from support import run, until
from support.jobs import FAULTY, Job, fresh_job

HANG_TIMEOUT_S = 5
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
            "no alarm": not (any(statuses) or report["findings"]),
        }


TRIALS = {"stragglers": straggler, "healthy": healthy}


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

"""Delays one rank of real jobs, and scores what is said of it. Healthy jobs must raise no alarm."""

import argparse
import json
import random
import re
import statistics
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rankscope._base.names import PHASES
from support import run
from support.jobs import FAULTY, fresh_job

TIMED, SCRIPTED = FAULTY.with_name("timed_job.py"), FAULTY.with_name("scripted_job.py")
PARALLELISMS = ("ddp", "fsdp", "pipeline")
LOADERS = ("plain", "workers", "thread")

Scores = dict[str, object]


def launch(script: Path, size: int, nodes: int, *arguments: object) -> tuple[dict, dict]:
    """The report, and the truth by rank. A second node's clock is skewed."""
    with fresh_job() as job:
        for node in range(nodes):
            variables = {"LD_PRELOAD": job.folder / "skew.so"} if node else {}
            for library in variables.values():
                run(["cc", "-shared", "-fPIC", "-o", library, Path(__file__).with_name("skew.c")])
            workers = size // nodes + (node < size % nodes)
            job.node(script, *arguments, nodes=nodes, workers=workers, static=True, **variables)
        assert not any(agent.wait() for agent in job.agents), job.agents[0].stderr
        lines = re.findall(r"truth (.*)", "".join(agent.stdout for agent in job.agents))
        return job.report(), {truth["rank"]: truth for truth in map(json.loads, lines)}


def accuracy(number: int, draw: random.Random) -> Scores:
    """The true cost is how much longer the job takes than one without the delay."""
    parallel, phase, steps = PARALLELISMS[number // 5 % 3], PHASES[number % 5], 24
    rank, common = draw.randrange(2), (f"--parallel={parallel}", "--ms", 40, 120, 160, 40, 40)
    _, healthy = launch(TIMED, 2, 1, *common, "--steps=12")
    slow = (f"--slow={phase}", f"--rank={rank}", "--by-ms=200", f"--steps={steps}")
    report, truths = launch(TIMED, 2, 1, *common, *slow)
    measured, truth = report["phases"][rank], truths[rank]
    if parallel == "pipeline":  # It waits between its passes.
        measured["other_s"] -= measured["waiting_s"]
    errors = [abs(measured[f"{each}_s"] / truth[each] - 1) for each in PHASES]
    found = [each["evidence"] for each in report["findings"] if each["ranks"] == [rank]]
    cost = (truth["step"] - healthy[rank]["step"]) * steps
    return {
        "case": f"{parallel}, {phase} on rank {rank}",
        "rank and phase named": [each["phase"] for each in found] == [phase],
        "worst phase's error": max(errors),
        "cost over the true cost": found[0]["cost_s"] / cost if found else 0.0,
    }


def straggler(number: int, draw: random.Random) -> Scores:
    """15% of a rank's 80 ms. In a pipeline, work between the passes would cost less or nothing."""
    parallel, size = PARALLELISMS[number % 3], draw.randint(2, 4)
    phase = draw.choice(PHASES[1:3] if parallel == "pipeline" else PHASES)
    rank, every, nodes = draw.randrange(size), (1, 1, 1, 5)[number % 4], 1 + (number % 5 == 4)
    slow = (f"--slow={phase}", f"--rank={rank}", f"--by-ms={12 * every}", f"--every={every}")
    steps = f"--steps={120 if every == 1 else 280}"
    report, _ = launch(TIMED, size, nodes, f"--parallel={parallel}", steps, *slow)
    found = report["findings"]
    return {
        "case": f"{parallel}, {phase} every {every}, rank {rank} of {size} on {nodes}",
        "it alone is named": [(f["kind"], f["ranks"]) for f in found] == [("straggler", [rank])],
        "phase named": [each["evidence"].get("phase") for each in found] == [phase],
    }


def healthy(number: int, draw: random.Random) -> Scores:
    """Three in five prefetch, with loaders that take most of a step and only just keep up."""
    size, script = draw.randint(2, 4), TIMED
    if number % 5 == 4:
        layout = draw.choice(("--batch-norm", "--accumulate=2", "--prof"))
        script, arguments = FAULTY, ["--ddp", layout, "--load-s=0.02", "--compute-s=0.02"]
        arguments += ["--steps=150", "--checkpoint-s=1", "--checkpoint-every=40"]
    else:
        loader = LOADERS[(0, 1, 2, 1)[number % 5]]
        arguments = [f"--parallel={draw.choice(PARALLELISMS)}", f"--loader={loader}", "--steps=120"]
        arguments += [f"--jitter={draw.choice((0, 0.2, 0.5))}"]
        arguments += [
            "--ms",
            10 if loader == "plain" else draw.choice((50, 65, 75)),
            20,
            30,
            10,
            10,
        ]
    report, _ = launch(script, size, 1, *arguments)
    return {
        "case": f"{size} ranks: {' '.join(map(str, arguments))}",
        "no alarm": not report["findings"],
        "said": report["headlines"],
    }


def periods(number: int, draw: random.Random) -> Scores:
    """A delay of 50 ms that is steady, starts late, or ends. The job times it itself."""
    first, until, steps = ((0, 300, 300), (600, 900, 900), (100, 200, 560))[number % 3]
    with fresh_job() as job:
        agent = job.node(SCRIPTED, f"--steps={steps}", "--late", first, until, workers=3)
        assert agent.wait() == 0, agent.stderr
        began, ended = map(json.loads, re.findall(r"truth (.*)", agent.stdout))
        findings = job.report()["findings"]
    scores: Scores = {
        "case": f"steps {first} to {until - 1} of {steps}",
        "it alone is named": [(f["kind"], f["ranks"]) for f in findings] == [("straggler", [1])],
    }
    for found in (each for each in findings if each["kind"] == "straggler"):
        delayed_s, last_step = ended["last late"]["delayed_s"], found["last_step"] or steps - 1
        scores |= {
            "lag over the true lag": found["evidence"]["lag_s"] * (until - first) / delayed_s,
            "cost over the true cost": found["cost_s"] / delayed_s,
            "error of began_at, s": abs(found["began_at"] - began["late"]["at"]),
            "error of its steps": float(
                max(abs(found["step"] - first), abs(last_step + 1 - until))
            ),
        }
    return scores


TRIALS = {
    "accuracy": (accuracy, 15),
    "periods": (periods, 9),
    "stragglers": (straggler, 20),
    "healthy": (healthy, 40),
}


def summarize(results: list[Scores]) -> str:
    parts = []
    for key, first in results[0].items():
        values = [result[key] for result in results if key in result]
        if isinstance(first, bool):
            parts.append(f"{key} {sum(values)}/{len(values)}")
        elif isinstance(first, float):
            low, middle, high = min(values), statistics.median(values), max(values)
            parts.append(f"{key} {middle:.2f} ({low:.2f} to {high:.2f})")
    return ", ".join(parts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("kinds", nargs="*", metavar="KIND", help=", ".join(TRIALS))
    parser.add_argument("--runs", type=int)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--at-once", type=int, default=1)
    options = parser.parse_args()
    for kind in options.kinds or TRIALS:
        trial, runs = TRIALS[kind]
        draws = [random.Random(f"{kind} {options.seed} {n}") for n in range(options.runs or runs)]
        results = []
        with ThreadPoolExecutor(options.at_once) as pool:
            for result in pool.map(trial, range(len(draws)), draws):
                results.append(result)
                print(f"  {kind}: {result}", flush=True)
        print(f"{kind}: {summarize(results)}", flush=True)


if __name__ == "__main__":
    main()

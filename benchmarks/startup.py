"""How much later a job starts under `rankscope run` than under torchrun. The two take turns."""

import argparse
from statistics import mean, stdev
from time import time

from footprint import LAUNCHERS, collecting

from support.jobs import fresh_job

MOMENTS = ("a script's first line", "the end of its `import torch`", "the launcher's exit")
SCRIPT = "import time; print(time.time()); import torch; print(time.time())"


def launch(name: str) -> list[float]:
    """The seconds until each of the moments."""
    with fresh_job() as job, collecting() as collector:
        (script := job.folder / "start.py").write_text(SCRIPT)
        began = time()
        node = job.node(script, workers=1, launcher=LAUNCHERS[name], **collector.env)
        assert node.process.wait() == 0, node.stderr
        moments = [*map(float, node.stdout.split()), time()]
    assert bool(collector.spans) == (name == "rankscope")
    return [at - began for at in moments]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=30)  # A rendezvous naps at random.
    runs: dict[str, list[list[float]]] = {name: [] for name in LAUNCHERS}
    for pair in range(parser.parse_args().pairs):
        for name in sorted(LAUNCHERS, reverse=bool(pair % 2)):
            runs[name].append(launch(name))
    for index, moment in enumerate(MOMENTS):
        plain, ours = ([run[index] for run in each] for each in runs.values())
        added = [(on - off) / mean(plain) for off, on in zip(plain, ours, strict=True)]
        print(
            f"until {moment}: torchrun {mean(plain):.2f} s, rankscope run {mean(ours):.2f} s, "
            f"{mean(added):+.1%} +- {2 * stdev(added) / len(added) ** 0.5:.1%} (two standard errors)"
        )


if __name__ == "__main__":
    main()

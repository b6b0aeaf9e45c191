"""What logging to a file costs a worker, under torchrun and under `rankscope run`, in turns."""

import argparse
from statistics import median

from footprint import LAUNCHERS

from support.jobs import fresh_job

RECORDS = 50_000
SCRIPT = f"""
import json, logging, time
logging.basicConfig(filename="own.log", level="INFO", format="%(asctime)s %(levelname)s %(message)s")
log, costs = logging.getLogger("train"), {{}}
for name, extra in (("plain", None), ("with fields", {{"shard": 3, "split": "train"}})):
    wall, cpu = time.perf_counter(), time.process_time()
    for step in range({RECORDS}):
        log.info("step %d loss %.4f", step, 0.25, extra=extra)
    costs[f"{{name}}, CPU"] = (time.process_time() - cpu) / {RECORDS}
    costs[f"{{name}}, wall"] = (time.perf_counter() - wall) / {RECORDS}
print(json.dumps(costs))
"""


def measure(name: str, check: bool) -> dict[str, float]:
    with fresh_job() as job:
        (script := job.folder / "burst.py").write_text(SCRIPT)
        [costs] = job.node(script, workers=1, launcher=LAUNCHERS[name]).printed()
        if check and name == "rankscope":
            assert sum(log.body.startswith("step ") for log in job.telemetry().logs) == 2 * RECORDS
    return costs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=9)
    runs: dict[str, list[dict[str, float]]] = {name: [] for name in LAUNCHERS}
    for pair in range(parser.parse_args().pairs):
        for name in sorted(LAUNCHERS, reverse=bool(pair % 2)):
            runs[name].append(measure(name, check=pair == 0))
    for case in runs["rankscope"][0]:
        plain, ours = ([run[case] * 1e6 for run in each] for each in runs.values())
        ratios = [on / off for off, on in zip(plain, ours, strict=True)]
        print(
            f"{case:<18}torchrun {median(plain):5.1f} us, rankscope run {median(ours):5.1f} us, "
            f"{median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
        )


if __name__ == "__main__":
    main()

"""What each call costs, beside its peers. Subjects take turns, and their data must arrive."""

import argparse
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from subjects import LINE, WORDY_LINE

from support import ROOT, run
from support.collector import Collector
from support.telemetry import Telemetry, dumped

CALLS, SLOW_CALLS, EVENTS, LINES = 2_000_000, 40_000, 30_000, 160_000
LOGFIRE_PYTHON = ROOT / ".venv-logfire/bin/python"


class Case(NamedTuple):
    label: str
    subject: str
    count: int
    arrived: Callable[[Telemetry], int] | None = None
    """How many units arrived. With it, the subject is given a collector."""
    journal: bool = False
    variables: tuple[tuple[str, int], ...] = ()
    line: str = LINE


def metric(name: str, warm_up: int = 1) -> Callable[[Telemetry], int]:
    return lambda telemetry: telemetry.total(name) - warm_up


def logs(telemetry: Telemetry) -> int:
    return len(telemetry.logs)


def functions(count: int) -> Case:
    arrived = metric("rankscope.prof.calls", count)
    subject, variables = "rankscope prof, many functions", (("FUNCTIONS", count),)
    return Case(f"@prof, {count:,} functions", subject, 2 * CALLS, arrived, True, variables)


# The first case of each group is the one that the others are divided by.
GROUPS = {
    "prof": [
        Case("torch's @prof, null handler", "torch prof", CALLS // 4),
        Case("@prof, exporting", "rankscope prof", CALLS, metric("rankscope.prof.calls")),
        Case("@prof, null", "rankscope prof", CALLS),
        functions(200),
        functions(2000),
        Case("a wrapper with two clock reads", "floor", CALLS),
        Case("prometheus_client", "prometheus_client", CALLS // 4),
        Case("SDK counter and histogram", "SDK counter and histogram", SLOW_CALLS, metric("calls")),
        Case("Logfire span", "Logfire span", 2000, lambda telemetry: len(telemetry.spans) - 1),
    ],
    "put_metric": [
        Case("torch's put_metric, null handler", "torch put_metric", CALLS),
        Case("put_metric, exporting", "rankscope put_metric", CALLS, metric("loss.distribution")),
    ],
    "tensor": [
        Case("put_metric of a float", "rankscope put_metric", CALLS, metric("loss.distribution")),
        Case(
            "put_metric of a CPU tensor",
            "rankscope put_metric, tensor",
            CALLS,
            metric("loss.distribution"),
        ),
    ],
    "record": [
        Case("torch's record, to the null device", "torch record", EVENTS),
        Case("record, journalled", "rankscope record", EVENTS, journal=True),
    ],
    "lines": [
        Case("SDK Logger.emit over OTLP", "SDK Logger.emit", SLOW_CALLS, logs),
        Case(
            "TailLog, 8 files, journal to collector",
            "rankscope TailLog",
            LINES,
            logs,
            True,
            (("FILES", 8),),
        ),
        Case(
            "TailLog, 80 files, journal to collector",
            "rankscope TailLog",
            LINES,
            logs,
            True,
            (("FILES", 80),),
        ),
        Case(
            "TailLog, 8 files, lines of tokens and keys",
            "rankscope TailLog",
            LINES,
            logs,
            True,
            (("FILES", 8),),
            WORDY_LINE,
        ),
        Case(
            "torch's TailLog, which exports nothing",
            "torch TailLog",
            LINES,
            variables=(("FILES", 8),),
        ),
    ],
}


def measure(case: Case, folder: Path, check_journal: bool) -> float:
    variables: dict[str, object] = {"LOGS": folder / "logs", **dict(case.variables)}
    (folder / "logs").mkdir()
    for file in range(files := dict(case.variables).get("FILES", 0)):
        text = "".join(map(case.line.format, range(case.count // files)))
        (folder / f"logs/{file}.log").write_text(text)
    collector = Collector().start()
    collector.decodes_at_once = False  # Or it would take the other core from the subject.
    variables |= collector.env if case.arrived else {}
    variables |= {"RANKSCOPE_DIR": folder / "journal"} if case.journal else {}
    python = LOGFIRE_PYTHON if "Logfire" in case.label else sys.executable
    command = [python, Path(__file__).with_name("subjects.py"), case.subject, case.count]
    cost = float(run(command, cwd=folder, **variables).stdout)
    collector.stop()
    if case.arrived:
        collector.decode()
        assert case.arrived(collector) == case.count, (case.label, case.arrived(collector))
    elif case.journal and check_journal:
        assert logs(dumped(folder / "journal")) == case.count + 1
    return cost


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=", ".join(GROUPS))
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    for group in options.groups or GROUPS:
        cases = [c for c in GROUPS[group] if "Logfire" not in c.label or LOGFIRE_PYTHON.exists()]
        costs: dict[Case, list[float]] = {case: [] for case in cases}
        for round_number in range(options.rounds):
            for case in cases:
                with tempfile.TemporaryDirectory() as folder:
                    costs[case].append(measure(case, Path(folder), round_number == 0))
        for case, found in costs.items():
            ratios = [ours / base for ours, base in zip(found, costs[cases[0]], strict=True)]
            cost, ratio = statistics.median(found) * 1e6, statistics.median(ratios)
            print(
                f"{case.label:<44}{cost:9.3f} us {ratio:8.3f}x  ({min(ratios):.3f} to {max(ratios):.3f})"
            )
        print(flush=True)


if __name__ == "__main__":
    main()

"""The page's account of every rank: where it ran, how it ended, and one number for each measure."""

import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from statistics import median
from typing import Any

from rankscope._base import names
from rankscope._base.records import Attributes
from rankscope._base.values import shorten
from rankscope._model.finding import Waits
from rankscope._report import periods, tables
from rankscope._report.attempts import AttemptSummary
from rankscope._report.measurements import STEP
from rankscope._report.report import Report
from rankscope._report.sources import Process

ATTEMPT = "{attempt}"
OWN_WORK, WAITED, TROUBLE = "step:work", f"waited:{ATTEMPT}", f"trouble:{ATTEMPT}"
_OF_THE_END = ("waited:", "trouble:")
_TITLES = {
    names.STEP_DURATION: "step time",
    names.WAITING_DURATION: "waiting for peers, a step",
    names.COLLECTIVE_LAG: "lateness at collectives, a step",
    names.STEPS: "steps",
    names.MEMORY: "memory",
    names.WORKER_MEMORY: "memory, with child processes",
    names.CPU_TIME: "CPU time",
    names.LOSS: "loss, as given to backward",
}
_MAX_ATTEMPTS = 5
_MAX_LABEL = 160
_MAX_NUMBERS = 300_000
_LEAST_S = 0.001


@dataclass
class Measure:
    title: str
    unit: str
    values: dict[int, float] = field(default_factory=dict)

    def sets_apart(self, blamed: Sequence[int]) -> bool:
        """Whether the first blamed rank lies outside the others' range, by more than a trifle."""
        accused = set(blamed)
        others = [value for rank, value in self.values.items() if rank not in accused]
        if not (others and blamed and blamed[0] in self.values):
            return False
        own = self.values[blamed[0]]
        least = max(abs(median(others)) / 20, _LEAST_S if self.unit == "s" else 0.0)
        return max(own - max(others), min(others) - own) > least

    def for_page(self, key: str) -> dict[str, Any]:
        ordered = sorted(self.values)
        values = [rounded(self.values[rank]) for rank in ordered]
        listed = {} if ordered[-1] == len(ordered) - 1 else {"ranks": ordered}
        return {"key": key, "title": self.title, "unit": self.unit, "values": values, **listed}


def rounded(value: float) -> float:
    """Short in JSON. Near the largest float, rounding up would give infinity."""
    return float(f"{value:.5g}") if isinstance(value, float) and abs(value) < 1e308 else value


def function_key(name: str) -> str:
    return f"function:{name}"


def phase_key(name: str) -> str:
    return f"phase:{name}"


def is_mean(key: str) -> bool:
    """Whether the measure is a mean over all of the job's steps or calls."""
    return key.startswith((OWN_WORK, function_key(""), phase_key("")))


def phase_curve(name: str) -> str:
    return tables.series_label(names.PHASE_DURATION, {names.PHASE: name})


def label_of(name: str, attributes: Attributes) -> str:
    """A long one is cut, and a checksum keeps it distinct."""
    label = tables.series_label(name, attributes)
    if len(label) <= _MAX_LABEL:
        return label
    return f"{shorten(label, _MAX_LABEL)} #{zlib.crc32(label.encode()):08x}"


def title_of(label: str) -> str:
    phases = {phase_curve(phase): f"{phase} phase, a step" for phase in names.PHASES}
    return (_TITLES | phases).get(label, label)


def featured(report: Report) -> list[int]:
    """The ranks that are shown in full: the blamed ones, and the first few to compare with."""
    size = max((attempt.world_size for attempt in report.attempts), default=tables.MAX_RANKS_LISTED)
    few = size <= tables.MAX_RANKS_LISTED
    return list(dict.fromkeys([*tables.blamed(report), *range(size if few else 2)]))


def main_attempts(report: Report) -> list[AttemptSummary]:
    """The last one, and the last few before it that failed."""
    failed = [attempt for attempt in report.attempts[:-1] if attempt.status == "failed"]
    return failed[1 - _MAX_ATTEMPTS :] + report.attempts[-1:]


def _waits(report: Report, attempt: AttemptSummary) -> dict[int, float]:
    """As measured at the attempt's end. Without that, from the attempt's last stall."""
    found = {w.rank: w.waited_s for w in attempt.workers if w.waited_s is not None}
    stalls = [f for f in report.findings if f.attempt == attempt.attempt and f.is_stall]
    if stalls and not found:
        stall = max(stalls, key=lambda finding: finding.noticed_at)
        rows = details.waits if (details := stall.details_as(Waits)) else []
        length = periods.period_of(stall, report).length
        found = dict.fromkeys(stall.ranks, 0.0)
        found |= {rank: length for row in rows for rank in row.numbers}
    # Where all wait, as in a mismatch, their times differ only by when each was asked.
    return found if 0.0 in found.values() and any(found.values()) else {}


def _numbers(report: Report) -> Iterator[tuple[str, str, str, int | None, float | None]]:
    """The key, title and unit of a measure, with a rank and its value."""
    for each in report.phases:
        yield OWN_WORK, "own work, in a mean step", "s", each.rank, each.step_s - each.waiting_s
        for phase in (*names.PHASES, "waiting"):
            yield (
                phase_key(phase),
                f"{phase}, in a mean step",
                "s",
                each.rank,
                getattr(each, f"{phase}_s"),
            )
    for attempt in main_attempts(report):
        number = str(attempt.attempt)
        which = f", attempt {number}" * (len(report.attempts) > 1)
        waited = WAITED.replace(ATTEMPT, number), f"how long each rank was left waiting{which}"
        yield from ((*waited, "s", *each) for each in _waits(report, attempt).items())
        # A death by signal is dated too roughly for this.
        is_rough = any(w.ending == "failed" and (w.exit_code or -1) < 0 for w in attempt.workers)
        if attempt.status in ("failed", "cancelled") and attempt.workers and not is_rough:
            key = TROUBLE.replace(ATTEMPT, number)
            first = min(w.trouble_at for w in attempt.workers)
            title = f"how much later than the first each rank stopped{which}"
            yield from ((key, title, "s", w.rank, w.trouble_at - first) for w in attempt.workers)
    for timing in report.functions:
        name = "step time" if timing.function == STEP else timing.function
        mean = timing.total_s / max(timing.calls, 1)
        yield function_key(timing.function), f"{name}, mean", "s", timing.rank, mean
    for label, values in groupby(report.metrics, lambda v: label_of(v.name, v.attributes)):
        title = f"{title_of(label)}, last value"
        yield from ((label, title, each.unit, each.rank, each.value) for each in values)


def measures(report: Report, always: Sequence[int]) -> dict[str, Measure]:
    """Past the page's room, the later measures keep only the ranks that are `always` shown."""
    found: dict[str, Measure] = {}
    for count, (key, title, unit, rank, value) in enumerate(_numbers(report)):
        if rank is not None and value is not None and (count < _MAX_NUMBERS or rank in always):
            if key not in found:
                found[key] = Measure(title, unit)
            found[key].values[rank] = value
    return dict(sorted(found.items(), key=lambda each: each[0].startswith(_OF_THE_END)))


def directory(report: Report, processes: Sequence[Process]) -> dict[str, Any]:
    """By rank: its last host, and how each of the main attempts ended for it."""
    workers = sorted(processes, key=lambda process: process.resource.get(names.ATTEMPT, 0))
    hosts = {p.rank: p.resource.get(names.HOST, "") for p in workers if p.rank is not None}
    hosts |= {w.rank: w.host for attempt in report.attempts for w in attempt.workers}
    hosts = dict.fromkeys(tables.blamed(report), "") | hosts
    endings = {
        attempt.attempt: {
            worker.rank: worker.ending.replace("_", " ")
            + (f", {worker.verdict}" if worker.verdict != "none" else "")
            for worker in attempt.workers
        }
        for attempt in main_attempts(report)
    }
    return {"hosts": hosts, "endings": endings}

"""The page's data on every rank: where it ran, how it ended, and one number for each measure."""

import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from statistics import median

from rankscope._base import names
from rankscope._base.records import Attributes
from rankscope._base.values import shorten
from rankscope._model.codec import Struct
from rankscope._model.finding import Waits
from rankscope._report import periods, tables
from rankscope._report.attempts import AttemptSummary
from rankscope._report.reading.measurements import STEP
from rankscope._report.reading.processes import Process
from rankscope._report.report import Report

ATTEMPT = "{attempt}"
OWN_WORK, WAITED, TROUBLE = "step:work", f"waited:{ATTEMPT}", f"trouble:{ATTEMPT}"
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


class ShownMeasure(Struct):
    """A measure as measures.js gets it."""

    key: str
    title: str
    unit: str
    values: list[float]
    ranks: list[int] | None = None
    """The rank of each value. It is left out if the ranks are 0, 1, 2 and so on."""


class RankDirectory(Struct):
    hosts: dict[int, str]
    """Each rank's last host."""
    endings: dict[int, dict[int, str]]
    """By attempt and rank, how the rank ended."""


@dataclass
class Measure:
    """One number for each rank."""

    key: str
    title: str
    unit: str
    values: dict[int, float]
    is_mean: bool = False
    """Whether it is a mean over all of the job's steps or calls."""

    def sets_apart(self, blamed: Sequence[int]) -> bool:
        """Whether the first blamed rank lies outside the others' range, by more than noise."""
        accused = set(blamed)
        others = [value for rank, value in self.values.items() if rank not in accused]
        if not (others and blamed and blamed[0] in self.values):
            return False
        own = self.values[blamed[0]]
        least = max(abs(median(others)) / 20, _LEAST_S if self.unit == "s" else 0.0)
        return max(own - max(others), min(others) - own) > least

    def for_page(self) -> ShownMeasure:
        ordered = sorted(self.values)
        values = [rounded(self.values[rank]) for rank in ordered]
        listed = None if ordered[-1] == len(ordered) - 1 else ordered
        return ShownMeasure(self.key, self.title, self.unit, values, listed)


def rounded(value: float) -> float:
    """Round to keep the JSON short, except near the largest float, which would become infinite."""
    return float(f"{value:.5g}") if isinstance(value, float) and abs(value) < 1e308 else value


def function_key(name: str) -> str:
    return f"function:{name}"


def phase_key(name: str) -> str:
    return f"phase:{name}"


def phase_curve(name: str) -> str:
    return tables.series_label(names.PHASE_DURATION, {names.PHASE: name})


def label_of(name: str, attributes: Attributes) -> str:
    """Label a series. A long label is cut, and a checksum keeps it distinct."""
    label = tables.series_label(name, attributes)
    if len(label) <= _MAX_LABEL:
        return label
    return f"{shorten(label, _MAX_LABEL)} #{zlib.crc32(label.encode()):08x}"


def title_of(label: str) -> str:
    phases = {phase_curve(phase): f"{phase} phase, a step" for phase in names.PHASES}
    return (_TITLES | phases).get(label, label)


def featured(report: Report) -> list[int]:
    """Return the ranks that are shown in full: the blamed, and the first few for comparison."""
    size = max((attempt.world_size for attempt in report.attempts), default=tables.MAX_RANKS_LISTED)
    few = size <= tables.MAX_RANKS_LISTED
    return list(dict.fromkeys([*tables.blamed(report), *range(size if few else 2)]))


def main_attempts(report: Report) -> list[AttemptSummary]:
    """Return the last attempt, and the last few before it that failed."""
    failed = [attempt for attempt in report.attempts[:-1] if attempt.status == "failed"]
    return failed[1 - _MAX_ATTEMPTS :] + report.attempts[-1:]


def _waits(report: Report, attempt: AttemptSummary) -> dict[int, float]:
    """Return how long each rank waited: at the attempt's end, or else in its last stall."""
    found = {w.rank: w.waited_s for w in attempt.workers if w.waited_s is not None}
    stalls = [f for f in report.findings if f.attempt == attempt.attempt and f.is_stall]
    if stalls and not found:
        stall = max(stalls, key=lambda finding: finding.noticed_at)
        rows = details.waits if (details := stall.details_as(Waits)) else []
        length = periods.period_of(stall, report).length
        found = dict.fromkeys(stall.ranks, 0.0)
        found |= {rank: length for row in rows for rank in row.numbers}
    # If all ranks wait, as in a mismatch, their times differ only by when each was sampled.
    return found if 0.0 in found.values() and any(found.values()) else {}


def _of_steps(report: Report) -> Iterator[Measure]:
    work = {each.rank: each.step_s - each.waiting_s for each in report.phases}
    yield Measure(OWN_WORK, "own work, in a mean step", "s", work, is_mean=True)
    for phase in (*names.PHASES, "waiting"):
        spent = {each.rank: getattr(each, f"{phase}_s") for each in report.phases}
        yield Measure(phase_key(phase), f"{phase}, in a mean step", "s", spent, is_mean=True)


def _of_endings(report: Report) -> Iterator[Measure]:
    for attempt in main_attempts(report):
        if attempt.is_from_logs:
            continue
        number, workers = str(attempt.attempt), attempt.workers
        which = f", attempt {number}" * (len(report.attempts) > 1)
        title = f"how long each rank was left waiting{which}"
        yield Measure(WAITED.replace(ATTEMPT, number), title, "s", _waits(report, attempt))
        # The time of a death by signal is known too roughly to compare with the others.
        is_rough = any(w.ending == "failed" and (w.exit_code or -1) < 0 for w in workers)
        if attempt.status in ("failed", "cancelled") and workers and not is_rough:
            first = min(w.trouble_at for w in workers)
            title = f"how much later than the first each rank stopped{which}"
            delays = {w.rank: w.trouble_at - first for w in workers}
            yield Measure(TROUBLE.replace(ATTEMPT, number), title, "s", delays)


def _of_metrics(report: Report) -> Iterator[Measure]:
    for function, timings in groupby(report.functions, lambda timing: timing.function):
        title = f"{'step time' if function == STEP else function}, mean"
        means = {t.rank: t.total_s / max(t.calls, 1) for t in timings if t.rank is not None}
        yield Measure(function_key(function), title, "s", means, is_mean=True)
    for label, group in groupby(report.metrics, lambda v: label_of(v.name, v.attributes)):
        found = list(group)
        last = {v.rank: v.value for v in found if v.rank is not None and v.value is not None}
        yield Measure(label, f"{title_of(label)}, last value", found[0].unit, last)


def measures(report: Report, always: Sequence[int]) -> dict[str, Measure]:
    """Once the page has no room for more numbers, a measure keeps only the ranks in `always`."""
    steps, endings, metrics = (list(of(report)) for of in (_of_steps, _of_endings, _of_metrics))
    room = _MAX_NUMBERS
    for measure in (*steps, *endings, *metrics):
        numbered = enumerate(measure.values.items())
        kept = {rank: value for count, (rank, value) in numbered if count < room or rank in always}
        room, measure.values = room - len(measure.values), kept
    return {each.key: each for each in (*steps, *metrics, *endings) if each.values}


def directory(report: Report, processes: Sequence[Process]) -> RankDirectory:
    workers = sorted(processes, key=lambda process: process.resource.attempt)
    hosts = {p.rank: p.resource.host for p in workers if p.rank is not None}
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
    return RankDirectory(hosts, endings)

"""Reading what `compare` needs of one run."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

from rankscope._base import names
from rankscope._base.records import Distribution
from rankscope._export.journal.layout import Category
from rankscope._report.comparison.estimates import Estimate, of_timing
from rankscope._report.comparison.loss_curves import LossCurve, add_curves, by_step
from rankscope._report.reading import decoding
from rankscope._report.reading.directories import NoJournal
from rankscope._report.reading.losses import LossSeries
from rankscope._report.reading.measurements import final_readings
from rankscope._report.reading.moments import MetricKey, history
from rankscope._report.reading.processes import Process
from rankscope._report.reading.runs import Run
from rankscope._report.report import Report, build_report

T = TypeVar("T")

# In a large job, histograms are read from a sample of this size.
_MAX_NODES, _MAX_PROCESSES = 32, 256
# This many workers are followed over time, each at this many moments.
_MAX_COURSES, _MAX_MOMENTS = 8, 200
_TIMINGS = (
    *(names.STEP_DURATION, names.PROF_DURATION, names.PROF_DEVICE_DURATION),
    *(names.PHASE_DURATION, names.PHASE_DEVICE_DURATION),
    *(names.WAITING_DURATION, names.WAITING_DEVICE_DURATION),
)


@dataclass
class Profile:
    report: Report
    name: str
    timings: dict[MetricKey, Estimate] = field(default_factory=dict)
    calls: dict[MetricKey, int] = field(default_factory=dict)
    losses: dict[LossSeries, LossCurve] = field(default_factory=dict)
    """Through all attempts, by the training's own step."""
    facts: dict[str, str] = field(default_factory=dict)
    """The run's set-up: its command, size, status and versions."""

    @property
    def memory(self) -> float | None:
        """The memory of the largest rank: its peak if that is known, or else its last value."""
        peaks = [w.memory_bytes or 0 for attempt in self.report.attempts for w in attempt.workers]
        return max(peaks, default=0) or self.highest(names.WORKER_MEMORY, names.MEMORY)

    def nonfinite(self, loss: LossSeries) -> str | None:
        """Return `nan`, `inf` or `-inf`, if that is what the loss ended as on some rank."""
        ends = (each for each in self.report.metrics if each.nonfinite)
        return next(
            (v.nonfinite for v in ends if LossSeries.of(v.name, v.attributes) == loss), None
        )

    def highest(self, *metrics: str) -> float | None:
        values = (each.value or 0 for each in self.report.metrics if each.name in metrics)
        return max(values, default=0) or None


def _spread(items: Sequence[T], most: int) -> Sequence[T]:
    if len(items) <= most:
        return items
    return [items[round(n * (len(items) - 1) / (most - 1))] for n in range(most)]


def _setup(process: Process) -> dict[str, str]:
    found = dict(process.resource.attributes)
    for record in process.lifecycle():
        found |= record.attributes
    for frame in process.last_snapshot(Category.METRICS)[:1]:
        found |= {f"{s.scope.name}.version": s.scope.version for s in decoding.metric_scopes(frame)}
    prefix = names.SETTING_PREFIX
    return {
        key.removeprefix(prefix): str(value)
        for key, value in found.items()
        if key.endswith(".version") or key.startswith(prefix)
    }


def _facts(report: Report, workers: Sequence[Process]) -> dict[str, str]:
    facts = {"status": report.status or "", "command": report.command}
    for last in report.attempts[-1:]:
        facts |= {"world_size": str(last.world_size), "nodes": str(last.nodes)}
        facts["restarts"] = str(len(report.attempts) - 1)
    for worker in workers:
        facts.setdefault("world_size", str(worker.resource.world_size or ""))
        facts |= _setup(worker)
    return {key: value for key, value in facts.items() if value}


def profile(run: Run) -> Profile:
    some = replace(run, folders=list(_spread(run.folders, _MAX_NODES)))
    others = sorted(
        (process for process in some.processes() if not process.is_agent),
        key=lambda process: (process.resource.attempt, process.rank or 0),
    )
    if not (processes := [*run.processes(workers=False), *others]):
        raise NoJournal(f"job {run.name} has no readable record yet")
    found = Profile(build_report(run.job_id, processes), run.name)
    histograms: dict[MetricKey, list[Distribution]] = {}
    for process in _spread(others, _MAX_PROCESSES):
        for reading in final_readings(process):
            if reading.name in _TIMINGS and reading.kind == "histogram":
                histograms.setdefault(MetricKey.of(reading), []).append(reading.histogram)
    workers = [p for p in others if p.resource.kind != "child"]
    last = max((worker.resource.attempt for worker in workers), default=0)
    followed = _spread([w for w in workers if w.resource.attempt == last], _MAX_COURSES)
    histories = [history(worker, _MAX_MOMENTS) for worker in followed]
    for key, each in histograms.items():
        courses = [
            [at.timings[key] for at in moments if key in at.timings] for moments in histories
        ]
        if estimate := of_timing(each, [course for course in courses if course]):
            found.timings[key], found.calls[key] = estimate, sum(calls.total for calls in each)
    found.losses = by_step(others)
    for moments in () if found.losses else histories:  # Older journals have no single values.
        add_curves(found.losses, moments)
    found.facts = _facts(found.report, followed[:1])
    return found

"""Exporting every step into histograms, and a few steps as spans."""

import time
from collections.abc import Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

from rankscope._base import names
from rankscope._base.records import Attributes
from rankscope._probes.timing.split import StepGroup, phase_of
from rankscope._probes.timing.tracker import OTHER, WAITING
from rankscope._telemetry.pipeline import Pipeline
from rankscope._telemetry.registry import Feed

_SAMPLE_EVERY_S = 30.0
_SLOW_FACTOR, _MIN_EXCESS_S = 2, 0.05
_MAX_CHILDREN = 32
_OF_STEPS = (names.STEPS, names.TRAINING_TIME, names.SAMPLES, names.TOKENS)
_NAMES = {
    "host": (names.PHASE_DURATION, names.WAITING_DURATION),
    "device": (names.PHASE_DEVICE_DURATION, names.WAITING_DEVICE_DURATION),
}


class _PhaseSpan(NamedTuple):
    phase: int
    start_ns: int
    end_ns: int
    waiting_ns: int


class StepExport:
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._feeds: dict[tuple[str, str], Feed] = {}
        self._totals: dict[tuple[str, str], float] = {}
        self._next_span = {"periodic": 0.0, "slow": 0.0}

    def _extend(self, name: str, values: Sequence[float], phase: str = "") -> None:
        if (name, phase) not in self._feeds:
            registry, labels = self._pipeline.registry, {names.PHASE: phase} if phase else {}
            self._feeds[name, phase] = registry.feed(
                registry.series(name, "histogram", "s", labels)
            )
        self._feeds[name, phase].pending.extend(values)

    def totals(self, first_at: float, steps: int, training_s: float, checkpoint_s: float) -> None:
        registry = self._pipeline.registry
        # Reports read the counter's start time as the end of start-up.
        if (names.STEPS, "") not in self._totals:
            registry.series(names.STEPS, "counter", "{step}", {}).restart(int(first_at * 1e9))
        self.total(names.STEPS, "{step}", steps)
        self.total(names.TRAINING_TIME, "s", training_s)
        self.total(names.CHECKPOINT_TIME, "s", checkpoint_s)

    def total(self, name: str, unit: str, total: float, category: str = "") -> None:
        """Bring a counter up to a running total."""
        if (added := total - self._totals.get((name, category), 0)) > 0:
            labels = {names.TIME_CATEGORY: category} if category else {}
            self._pipeline.registry.record(name, "counter", added, labels, unit)
            self._totals[name, category] = total

    def gauge(self, name: str, value: float) -> None:
        if value != self._totals.get((name, "")):
            self._pipeline.registry.record(name, "gauge", value, {})
            self._totals[name, ""] = value

    def restart(self) -> None:
        """Training has begun. The iterations that came before it were a part of the start-up."""
        registry, now_ns = self._pipeline.registry, time.time_ns()
        for feed in self._feeds.values():
            feed.pending.clear()
            feed.series[0].restart(now_ns)
        for name in _OF_STEPS:
            if self._totals.pop((name, ""), None):
                registry.series(name, "counter", "", {}).restart(now_ns)

    def durations(self, group: StepGroup) -> None:
        self._extend(names.STEP_DURATION, group.seconds)

    def phases(self, group: StepGroup, clock: str) -> None:
        by_phase, waiting = _NAMES[clock]
        for phase, seconds in zip(names.PHASES, group.phases, strict=True):
            self._extend(by_phase, seconds, phase)
        self._extend(waiting, group.waiting)

    def sample(self, group: StepGroup, first_number: int, usual_s: float) -> None:
        """Turn one step into a span every 30 s, and one more if it took twice the usual time."""
        longest = max(group.seconds)
        is_slow = longest > _SLOW_FACTOR * usual_s + _MIN_EXCESS_S
        reason = "slow" if is_slow else "periodic"
        if group.times[0] < self._next_span[reason]:
            return
        self._next_span[reason] = group.times[0] + _SAMPLE_EVERY_S
        index, size = group.seconds.index(longest) if is_slow else -1, len(group.states)
        index %= len(group.seconds)
        origin, tracer = time.time() - time.perf_counter(), self._pipeline.tracer
        times = [int((origin + at) * 1e9) for at in group.times[index * size :][: size + 1]]
        facts: Attributes = {names.STEP_NUMBER: first_number + index, names.SAMPLED_AS: reason}
        span = tracer.start("step", facts, times[0])
        detach = span.attach()
        for phase, since, until, waited in _children(times, group.states):
            facts = {names.PHASE: names.PHASES[phase], names.STEP_WAITING: waited / 1e9}
            tracer.start(names.PHASES[phase], facts, since).end(until)
        detach()
        span.end(times[-1])


def _children(times: Sequence[int], states: Sequence[int]) -> list[_PhaseSpan]:
    """One step's unbroken intervals in each phase. If there are many, only the longest are kept."""
    found = []
    parts = zip(states, pairwise(times), strict=True)
    for phase, alike in groupby(parts, lambda part: phase_of(part[0])):
        intervals = list(alike)
        since, until = intervals[0][1][0], intervals[-1][1][1]
        if phase != OTHER or until - since > (times[-1] - times[0]) / 100:
            waited = sum(end - start for state, (start, end) in intervals if state & WAITING)
            found.append(_PhaseSpan(phase, since, until, waited))
    return sorted(found, key=lambda span: span.start_ns - span.end_ns)[:_MAX_CHILDREN]

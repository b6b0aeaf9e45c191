"""A whole job's final metrics: `@prof` timings, phases of steps, and last values."""

import random
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from rankscope._base import names
from rankscope._base.histogram import merge, quantile
from rankscope._base.records import Attributes, Distribution
from rankscope._report.reading import steps, throughput
from rankscope._report.reading.processes import Process
from rankscope._report.reading.series import OUR_PREFIXES, Reading, SeriesTotals

STEP = "(optimizer step)"
"""The name under which whole steps are listed among the functions."""

_RANK_GAUGES = (names.WORKER_MEMORY, names.COLLECTIVE_LAG)
_GPU_PREFIXES = ("hw.", "rankscope.gpu.")
# These are read of every rank, however many there are.
_ESSENTIAL = steps.METRICS | {
    *throughput.METRICS,
    *(names.STEPS, names.STEP_DURATION, names.DROPPED, names.STALE, names.NONFINITE),
    *(names.CPU_TIME, names.LOSS, "loss"),
}
_SHOWN_APART = steps.METRICS | throughput.METRICS | {names.HOTSPOT_SHARE}
# These count from the start of the process. After `configure` they go on, and must not be added.
_PROCESS_TOTALS = (names.STEPS, names.CPU_TIME)


@dataclass(slots=True)
class FunctionTiming:
    function: str
    rank: int | None
    calls: int
    failures: int
    total_s: float
    p50_s: float
    p99_s: float
    max_s: float


@dataclass(slots=True)
class LastValue:
    name: str
    attributes: Attributes
    rank: int | None
    value: float | None
    """None if it was not finite."""
    unit: str
    nonfinite: str | None = None
    """`nan`, `inf` or `-inf`, if it was not finite."""


def sample(ranks: Sequence[int], most: int) -> list[int]:
    """Pick ranks at random, since a fixed stride could fall in step with nodes or groups."""
    return sorted(random.Random(0).sample(ranks, max(min(most, len(ranks)), 0)))


def final_readings(process: Process, in_full: bool = True) -> list[Reading]:
    """Unless `in_full`, read only the essential metrics, and no buckets of histograms."""
    wanted: Callable[[str], bool] = bool if in_full else _ESSENTIAL.__contains__
    found = SeriesTotals(wanted, in_full).add(process.last_snapshot())
    # A delta snapshot lacks the counters that have not moved, so it may hold only gauges.
    if all(reading.kind == "gauge" or reading.is_delta for reading in found):
        return SeriesTotals(wanted, in_full).add(process.all_exports())
    return found


def _supervisor_readings(process: Process, is_delta: bool, in_full: bool) -> list[Reading]:
    """A supervisor may have no counter that shows its temporality, so the workers' is passed in."""

    def wanted(name: str) -> bool:
        is_of_gpu = name.startswith(_GPU_PREFIXES)
        return name in _RANK_GAUGES or name == names.DROPPED or (in_full and is_of_gpu)

    found = SeriesTotals(wanted).add(process.last_snapshot())
    if not is_delta:
        return found
    counters = (names.DROPPED, names.GPU_ERRORS)
    likely = (f for f in process.all_exports() if any(c.encode() in f.payload for c in counters))
    gauges = [reading for reading in found if reading.kind == "gauge"]
    return gauges + SeriesTotals(counters.__contains__).add(likely)


class Measurements:
    """Joins the final readings of all of a job's processes, by rank."""

    def __init__(self, in_full: set[int | None] | None = None) -> None:
        """Of a rank outside `in_full`, only the essential metrics are read. None means all."""
        self._in_full, self._is_delta = in_full, False
        self._durations: dict[tuple[str, int | None], Distribution] = {}
        self._failures: Counter[tuple[str, int | None]] = Counter()
        self._values: dict[tuple[str, str, int | None], tuple[int, LastValue]] = {}
        """By name, attributes and rank: the latest attempt, and the value in it."""
        self.first_step: dict[int, float] = {}
        """When each attempt's first step ended."""
        self.dropped: dict[str, int] = {}
        self.steps = steps.StepTimes()
        self.throughput = throughput.ThroughputTotals()

    def add(self, process: Process) -> None:
        """Add the oldest process first, and supervisors last. `configure` starts a new one."""
        attempt, rank = process.resource.attempt, process.rank
        is_full = self._in_full is None or not self._in_full.isdisjoint(process.ranks)
        if process.is_agent:
            found = _supervisor_readings(process, self._is_delta, is_full)
        else:
            found = final_readings(process, is_full)
            self._is_delta |= any(reading.is_delta for reading in found)
        if process.resource.kind == "worker" and rank is not None:
            self.steps.add(attempt, rank, found)
            self.throughput.add(attempt, rank, process.resource.attributes.get(names.ROLE), found)
        # A stale flag replaces the value of its gauge, so the flags come last.
        for reading in sorted(found, key=lambda each: each.name == names.STALE):
            name, facts = reading.name, reading.attributes
            function = (facts.get(names.FUNCTION, STEP), rank)
            if name in _SHOWN_APART or name.endswith(names.DISTRIBUTION_SUFFIX):
                continue
            if name == names.DROPPED:
                what = f"{facts[names.SIGNAL]} ({facts[names.REASON]})"
                self.dropped[what] = self.dropped.get(what, 0) + int(reading.value)
            elif name in (names.PROF_DURATION, names.STEP_DURATION):
                if is_full:
                    before, timed = self._durations.get(function), reading.histogram
                    self._durations[function] = merge(before, timed) if before else timed
            elif name == names.PROF_CALLS:
                if facts.get(names.OUTCOME) == "failure":
                    self._failures[function] += int(reading.value)
            elif name != names.STALE or reading.value:
                self._add_value(reading, process)

    def _add_value(self, reading: Reading, process: Process) -> None:
        attempt, start = process.resource.attempt, reading.start
        if reading.name == names.STEPS:
            self.first_step[attempt] = min(self.first_step.get(attempt, start), start)
        name, number = reading.label, reading.value
        if reading.kind == "histogram":
            name, number = f"{name} (median)", quantile(reading.histogram, 0.5)
        rank = reading.rank if process.is_agent else process.rank
        attributes = reading.own_attributes(process.is_agent)
        key = (name, repr(attributes), rank)
        held_attempt, held = self._values.get(key, (-1, None))
        adds_up = reading.kind == "counter" and reading.name not in _PROCESS_TOTALS
        if held and held_attempt == attempt and adds_up:  # As from a rank's data loader workers.
            number += held.value or 0
        if attempt >= held_attempt:
            nonfinite = reading.nonfinite
            value = None if nonfinite else number
            self._values[key] = (
                attempt,
                LastValue(name, attributes, rank, value, reading.unit, nonfinite),
            )

    def timings(self) -> list[FunctionTiming]:
        """The function that took the most time over all ranks comes first."""
        found = [
            FunctionTiming(
                *key,
                timed.total,
                self._failures[key],
                timed.sum,
                quantile(timed, 0.5),
                quantile(timed, 0.99),
                timed.max,
            )
            for key, timed in self._durations.items()
        ]
        totals: dict[str, float] = {}
        for timing in found:
            totals[timing.function] = totals.get(timing.function, 0.0) + timing.total_s
        return sorted(found, key=lambda t: (-totals[t.function], t.function, t.rank or 0))

    def values(self) -> list[LastValue]:
        """The user's metrics and the loss come first."""

        def order(value: LastValue) -> tuple[bool, str, str, int]:
            is_ours = value.name.startswith(OUR_PREFIXES) and value.name != names.LOSS
            return is_ours, value.name, repr(value.attributes), value.rank or 0

        return sorted((value for _, value in self._values.values()), key=order)

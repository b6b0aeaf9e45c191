"""A job's metrics, from each process's last snapshot: `@prof` timings and last values."""

import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

from rankscope._base import names
from rankscope._base.histogram import merge, quantile
from rankscope._base.records import Attributes, Buckets, Distribution
from rankscope._export.journal import reader
from rankscope._export.journal.frames import Frame
from rankscope._export.journal.layout import Category
from rankscope._export.otlp.messages import item_lists, plain_attributes
from rankscope._report.sources import Process
from rankscope._report.steps import PHASE_METRICS, TIME_METRICS, StepTimes

STEP = "(optimizer step)"
_DELTA = 1
_NO_BUCKETS = Buckets(0, ())
_OF_A_RANK = (names.WORKER_MEMORY, names.COLLECTIVE_LAG)
_OF_A_GPU = ("hw.", "rankscope.gpu.")
# What is read of every rank, however many there are.
_ESSENTIAL = frozenset(
    [
        *(*PHASE_METRICS, *TIME_METRICS, names.STEPS, names.STEP_DURATION, names.DROPPED),
        *(names.STALE, names.NONFINITE, names.CPU_TIME, names.LOSS, "loss"),
    ]
)

# Since the process began, and so repeated by each pipeline that it has had.
_PROCESS_TOTALS = (names.STEPS, names.CPU_TIME)

Wanted = Callable[[str], bool]


@dataclass(slots=True)
class Timing:
    function: str
    rank: int | None
    calls: int
    failures: int
    total_s: float
    p50_s: float
    p99_s: float
    max_s: float


@dataclass(slots=True)
class Value:
    name: str
    attributes: Attributes
    rank: int | None
    value: float | None
    """None if it was not finite."""
    unit: str
    nonfinite: str | None = None
    """Then `nan`, `inf` or `-inf`."""


@dataclass(slots=True)
class Reading:
    name: str
    kind: str
    unit: str
    attributes: Attributes
    start: float
    value: Any
    is_delta: bool
    extremes: Sequence[Any] = ()
    """A gauge's exemplars."""

    def take_rank(self) -> int | None:
        """A supervisor's reading is of the rank in its attributes, if of any."""
        self.attributes.pop(names.HARDWARE_ID, None)
        self.attributes.pop(names.HARDWARE_TYPE, None)
        return self.attributes.pop(names.RANK, None)  # type: ignore[no-any-return]

    @property
    def label(self) -> str:
        """The name that the user gave it."""
        original = self.attributes.get(names.METRIC_NAME)
        return self.name if self.name == names.NONFINITE or not original else str(original)

    @property
    def own_attributes(self) -> Attributes:
        """A group is left out unless it may be what tells two series apart, as `val` does."""
        group = self.attributes.get(names.GROUP)
        is_plain = group == names.DEFAULT_GROUP or self.label.startswith(f"{group}.")
        hidden = {names.GROUP: is_plain, names.METRIC_NAME: self.name != names.NONFINITE}
        return {key: value for key, value in self.attributes.items() if not hidden.get(key)}


def _value(kind: str, point: Any, buckets: bool) -> int | float | Distribution:
    if kind in ("sum", "gauge"):
        return getattr(point, point.WhichOneof("value") or "as_int")  # type: ignore[no-any-return]
    totals = (point.count, point.sum, point.min, point.max)
    if not buckets:
        return Distribution(*totals, _NO_BUCKETS)
    if kind == "histogram":
        counts = Buckets(0, list(point.bucket_counts))
        return Distribution(*totals, counts, bounds=list(point.explicit_bounds))
    sides = [
        Buckets(side.offset, side.bucket_counts[:]) for side in (point.positive, point.negative)
    ]
    return Distribution(*totals, sides[0], sides[1], point.zero_count, point.scale)


def sample(ranks: Sequence[int], most: int) -> list[int]:
    """Spread over the job, and not in step with its nodes or its parallel groups."""
    return sorted(random.Random(0).sample(ranks, max(min(most, len(ranks)), 0)))


def readings(frame: Frame, wanted: Wanted = bool, buckets: bool = True) -> Iterator[Reading]:
    for _, metrics in item_lists("metrics", reader.decode(Category.METRICS, frame)):
        for metric in metrics:
            if wanted(metric.name):
                yield from readings_of(metric, buckets)


def readings_of(metric: Any, buckets: bool) -> Iterator[Reading]:
    name, kind, unit = metric.name, metric.WhichOneof("data") or "gauge", metric.unit
    data = getattr(metric, kind)
    delta = kind != "gauge" and data.aggregation_temporality == _DELTA
    for point in data.data_points:
        attributes, start = plain_attributes(point.attributes), point.start_time_unix_nano
        value, extremes = _value(kind, point, buckets), point.exemplars if kind == "gauge" else ()
        yield Reading(name, kind, unit, attributes, start / 1e9, value, delta, extremes)


def _combine(frames: Iterable[Frame], wanted: Wanted, buckets: bool = True) -> list[Reading]:
    series: dict[tuple[str, str], Reading] = {}
    for frame in frames:
        for reading in readings(frame, wanted, buckets):
            key = (reading.name, repr(reading.attributes))
            if reading.is_delta and (before := series.get(key)):
                is_number = reading.kind == "sum"
                value = (
                    before.value + reading.value
                    if is_number
                    else merge(before.value, reading.value)
                )
                reading.value, reading.start = value, before.start
            series[key] = reading
    return list(series.values())


def _may_be_delta(found: Sequence[Reading]) -> bool:
    """Under delta temporality, a snapshot lacks the counters that have not moved."""
    return all(reading.kind == "gauge" or reading.is_delta for reading in found)


def final_readings(process: Process, in_full: bool = True) -> list[Reading]:
    """Unless `in_full`, only the essential metrics, and of histograms only their totals."""
    wanted: Wanted = bool if in_full else _ESSENTIAL.__contains__
    found = _combine(process.last_snapshot(), wanted, in_full)
    if _may_be_delta(found):
        return _combine(
            chain(process.frames(Category.METRICS), process.unexported()), wanted, in_full
        )
    return found


def _of_supervisor(process: Process, is_delta: bool, in_full: bool) -> list[Reading]:
    """Its gauges of the ranks. It may have no counter to show its temporality, so it is told."""
    found = _combine(
        process.last_snapshot(),
        lambda name: (
            name in (*_OF_A_RANK, names.DROPPED) or (in_full and name.startswith(_OF_A_GPU))
        ),
    )
    gauges = [reading for reading in found if reading.kind == "gauge"]
    if not is_delta:
        return found
    counters = (names.DROPPED, names.GPU_ERRORS)
    frames = chain(process.frames(Category.METRICS), process.unexported())
    likely = (f for f in frames if any(name.encode() in f.payload for name in counters))
    return gauges + _combine(likely, counters.__contains__)


class Measurements:
    def __init__(self, in_full: set[int | None] | None = None) -> None:
        self._in_full, self._is_delta = in_full, False
        self._durations: dict[tuple[str, int | None], Distribution] = {}
        self._failures: dict[tuple[str, int | None], int] = {}
        self._values: dict[tuple[str, str, int | None], tuple[int, Value]] = {}
        self.first_step: dict[int, float] = {}
        """By attempt, when its first step ended."""
        self.dropped: dict[str, int] = {}
        self.steps = StepTimes()

    def add(self, process: Process) -> None:
        """The oldest first, and supervisors last. After `configure`, a process counts as new."""
        attempt, rank = process.resource.get(names.ATTEMPT, 0), process.rank
        is_worker = process.resource.get(names.PROCESS_KIND) == "worker"
        is_full = self._in_full is None or not self._in_full.isdisjoint(process.ranks())
        if process.is_agent:
            found = _of_supervisor(process, self._is_delta, is_full)
        else:
            found = final_readings(process, is_full)
            self._is_delta |= any(reading.is_delta for reading in found)
        # A value that was not finite came after its gauge's last, and takes its place.
        for reading in sorted(found, key=lambda r: r.name == names.STALE):
            function = reading.attributes.get(names.FUNCTION, STEP)
            if is_worker and rank is not None:
                self._add_step_time(reading, attempt, rank)
            if reading.name in PHASE_METRICS or reading.name in TIME_METRICS:
                continue
            if reading.name == names.DROPPED:
                what = f"{reading.attributes[names.SIGNAL]} ({reading.attributes[names.REASON]})"
                self.dropped[what] = self.dropped.get(what, 0) + reading.value
            elif process.is_agent:
                self._add_value(reading, attempt, reading.take_rank())
            elif reading.name in (names.PROF_DURATION, names.STEP_DURATION):
                if is_full:
                    before = self._durations.get((function, rank))
                    merged = merge(before, reading.value) if before else reading.value
                    self._durations[function, rank] = merged
            elif reading.name == names.PROF_CALLS:
                if reading.attributes.get(names.OUTCOME) == "failure":
                    key = (function, rank)
                    self._failures[key] = self._failures.get(key, 0) + reading.value
            elif reading.name == names.STALE:
                if reading.value:
                    self._add_value(reading, attempt, rank)
            elif not reading.name.endswith(names.DISTRIBUTION_SUFFIX):
                self._add_value(reading, attempt, rank)

    def _add_step_time(self, reading: Reading, attempt: int, rank: int) -> None:
        name, value = reading.name, reading.value
        if name in PHASE_METRICS:
            self.steps.add_phase(rank, name, reading.attributes, value)
        elif name in TIME_METRICS:
            self.steps.set_total(attempt, rank, name, value)
        elif name == names.STEPS:
            self.steps.set_total(attempt, rank, "first_step_at", reading.start)
        elif name == names.STEP_DURATION:
            self.steps.add_total(attempt, rank, "steps", value.total)
            self.steps.add_total(attempt, rank, "stepped_s", value.sum)

    def _add_value(self, reading: Reading, attempt: int, rank: int | None) -> None:
        if reading.name == names.STEPS:
            self.first_step[attempt] = min(
                self.first_step.get(attempt, reading.start), reading.start
            )
        name, number = reading.label, reading.value
        if isinstance(number, Distribution):
            name, number = f"{name} (median)", quantile(number, 0.5)
        nonfinite = None
        if reading.name == names.STALE:
            number, nonfinite = None, reading.attributes.pop(names.METRIC_VALUE)
        attributes = reading.own_attributes
        key = (name, repr(attributes), rank)
        held_attempt, held = self._values.get(key, (-1, None))
        adds_up = reading.kind == "sum" and reading.name not in _PROCESS_TOTALS
        if held and held_attempt == attempt and adds_up:  # A rank's data loaders.
            number += held.value
        if attempt >= held_attempt:
            value = Value(name, attributes, rank, number, reading.unit, nonfinite)
            self._values[key] = (attempt, value)

    def timings(self) -> list[Timing]:
        found = [
            Timing(
                *key,
                reading.total,
                self._failures.get(key, 0),
                reading.sum,
                quantile(reading, 0.5),
                quantile(reading, 0.99),
                reading.max,
            )
            for key, reading in self._durations.items()
        ]
        totals: dict[str, float] = {}
        for timing in found:
            totals[timing.function] = totals.get(timing.function, 0.0) + timing.total_s
        return sorted(found, key=lambda t: (-totals[t.function], t.function, t.rank or 0))

    def values(self) -> list[Value]:
        def order(value: Value) -> tuple[bool, str, str, int]:
            ours = value.name.startswith((names.LIFECYCLE_PREFIX, "process.", "hw."))
            ours &= value.name != names.LOSS
            return ours, value.name, repr(value.attributes), value.rank or 0

        return sorted((value for _, value in self._values.values()), key=order)

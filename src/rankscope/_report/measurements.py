"""A job's metrics, from each process's last snapshot: `@prof` timings and last values."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from rankscope._base import names
from rankscope._base.histogram import merge, quantile
from rankscope._base.records import Attributes, Buckets, Distribution
from rankscope._export.journal import reader
from rankscope._export.journal.frames import Frame
from rankscope._export.journal.layout import Category
from rankscope._export.otlp.messages import data_points, item_lists, plain_attributes
from rankscope._report.sources import Process
from rankscope._report.steps import PHASE_METRICS, TIME_METRICS, StepTimes

STEP = "(optimizer step)"
_DELTA = 1
_UNLABELLED = (names.GROUP, names.METRIC_NAME)


@dataclass
class Timing:
    function: str
    rank: int | None
    calls: int
    failures: int
    total_s: float
    p50_s: float
    p99_s: float
    max_s: float


@dataclass
class Value:
    name: str
    attributes: Attributes
    rank: int | None
    value: float | None
    """None if it was not finite."""
    unit: str
    nonfinite: str | None = None
    """Then `nan`, `inf` or `-inf`."""


@dataclass
class Reading:
    name: str
    kind: str
    unit: str
    attributes: Attributes
    start: float
    value: Any
    is_delta: bool

    @property
    def label(self) -> str:
        """The name that the user gave it."""
        original = self.attributes.get(names.METRIC_NAME)
        return self.name if self.name == names.NONFINITE or not original else str(original)

    @property
    def own_attributes(self) -> Attributes:
        hidden = (names.GROUP,) if self.name == names.NONFINITE else _UNLABELLED
        return {key: value for key, value in self.attributes.items() if key not in hidden}


def _value(kind: str, point: Any) -> int | float | Distribution:
    if kind in ("sum", "gauge"):
        return getattr(point, point.WhichOneof("value") or "as_int")  # type: ignore[no-any-return]
    totals = (point.count, point.sum, point.min, point.max)
    if kind == "histogram":
        counts = Buckets(0, list(point.bucket_counts))
        return Distribution(*totals, counts, bounds=list(point.explicit_bounds))
    sides = [
        Buckets(side.offset, list(side.bucket_counts)) for side in (point.positive, point.negative)
    ]
    return Distribution(*totals, sides[0], sides[1], point.zero_count, point.scale)


def readings(frame: Frame, skip: Sequence[str] = ()) -> Iterator[Reading]:
    for _, metrics in item_lists("metrics", reader.decode(Category.METRICS, frame)):
        for metric in metrics:
            if metric.name in skip:
                continue
            kind = metric.WhichOneof("data")
            delta = getattr(getattr(metric, kind), "aggregation_temporality", None) == _DELTA
            for point in data_points(metric):
                attributes, start = plain_attributes(point.attributes), point.start_time_unix_nano
                value = _value(kind, point)
                yield Reading(metric.name, kind, metric.unit, attributes, start / 1e9, value, delta)


def _combine(frames: Iterable[Frame]) -> list[Reading]:
    series: dict[tuple[str, str], Reading] = {}
    for frame in frames:
        for reading in readings(frame):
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


def final_readings(process: Process) -> list[Reading]:
    interim = [frame for _, frame in reader.final_interim(process.streams, process.name)]
    last = interim or [
        frame for _, frame in reader.last_snapshot(process.segments(Category.METRICS))
    ]
    found = _combine(last)
    if any(reading.is_delta for reading in found) or not any(r.kind != "gauge" for r in found):
        return _combine([*process.frames(Category.METRICS), *interim])
    return found


class Measurements:
    def __init__(self) -> None:
        self._durations: dict[tuple[str, int | None], Distribution] = {}
        self._failures: dict[tuple[str, int | None], int] = {}
        self._values: dict[tuple[str, str, int | None], tuple[int, Value]] = {}
        self.first_step: dict[int, float] = {}
        """By attempt, when its first step ended."""
        self.dropped: dict[str, int] = {}
        self.steps = StepTimes()

    def add(self, process: Process) -> None:
        attempt, rank = process.resource.get(names.ATTEMPT, 0), process.rank
        # A value that was not finite came after its gauge's last, and takes its place.
        for reading in sorted(final_readings(process), key=lambda r: r.name == names.STALE):
            function = reading.attributes.get(names.FUNCTION, STEP)
            if process.resource.get(names.PROCESS_KIND) == "worker" and rank is not None:
                self._add_step_time(reading, attempt, rank)
            if reading.name in PHASE_METRICS or reading.name in TIME_METRICS:
                continue
            if reading.name == names.DROPPED:
                what = f"{reading.attributes[names.SIGNAL]} ({reading.attributes[names.REASON]})"
                self.dropped[what] = self.dropped.get(what, 0) + reading.value
            elif reading.name == names.WORKER_MEMORY or names.HARDWARE_ID in reading.attributes:
                reading.attributes.pop(names.HARDWARE_ID, None)
                reading.attributes.pop(names.HARDWARE_TYPE, None)
                self._add_value(reading, attempt, reading.attributes.pop(names.RANK, rank))
            elif process.is_agent:
                continue
            elif reading.name in (names.PROF_DURATION, names.STEP_DURATION):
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
            self.steps.add_total(attempt, rank, name, value)
        elif name == names.STEPS:
            self.steps.add_total(attempt, rank, "first_step_at", reading.start)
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
        key = (name, repr(reading.own_attributes), rank)
        held_attempt, held = self._values.get(key, (-1, None))
        if held and held_attempt == attempt and reading.kind == "sum":  # A rank's data loaders.
            number += held.value
        if attempt >= held_attempt:
            value = Value(name, reading.own_attributes, rank, number, reading.unit, nonfinite)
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

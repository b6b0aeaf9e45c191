"""A process's running totals at one moment after another, without their histograms' buckets."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from opentelemetry.proto.metrics.v1.metrics_pb2 import AGGREGATION_TEMPORALITY_DELTA

from rankscope._base import names
from rankscope._export.journal import reader
from rankscope._export.journal.frames import Frame
from rankscope._export.journal.layout import Category, Streams
from rankscope._export.otlp.messages import item_lists, plain_value
from rankscope._report import losses
from rankscope._report.losses import Series
from rankscope._report.measurements import readings_of

Key = tuple[str, Any]
"""A metric's name, and the phase, function, rank or category that the series is of."""

STEP: Key = (names.STEP_DURATION, None)
_LOSS_COUNTS = tuple(name + names.DISTRIBUTION_SUFFIX for name in losses.NAMES)
_LABELS = frozenset((names.PHASE, names.FUNCTION, names.RANK, names.TIME_CATEGORY))
_OURS = (names.LIFECYCLE_PREFIX, "process.", "hw.")
_RECENT_S, _RECENT_SNAPSHOTS = 10.0, 4


@dataclass
class Totals:
    time: float = 0.0
    values: dict[Key, float] = field(default_factory=dict)
    """Gauges and counters."""
    timings: dict[Key, tuple[int, float]] = field(default_factory=dict)
    """Each one's count and sum."""
    losses: dict[Series, float] = field(default_factory=dict)
    loss_extremes: dict[Series, list[tuple[float, float]]] = field(default_factory=dict)
    """Times and values, since the export before."""
    loss_counts: dict[Series, int] = field(default_factory=dict)
    """How many values each has had, where `put_metric` has counted them."""
    first_step_at: float | None = None
    is_delta: bool = False

    @property
    def steps(self) -> int:
        return int(self.values.get((names.STEPS, None), 0))

    @property
    def loss(self) -> float | None:
        return self.losses[series] if (series := losses.of_training(self.losses)) else None

    def mean(self, key: Key, since: "Totals | None" = None) -> float | None:
        count, spent = self.timings.get(key, (0, 0.0))
        before = since.timings.get(key, (0, 0.0)) if since else (0, 0.0)
        return (spent - before[1]) / (count - before[0]) if count > before[0] else None

    def after(self, frames: Sequence[Frame], functions: bool) -> "Totals":
        """With one more snapshot. Only under delta temporality do earlier ones matter."""
        new = Totals(frames[0].time_ns / 1e9, dict(self.values), dict(self.timings))
        new.first_step_at = self.first_step_at
        new.losses, new.loss_counts = dict(self.losses), dict(self.loss_counts)
        stale: dict[Series, float] = {}
        for frame in frames:
            for _, metrics in item_lists("metrics", reader.decode(Category.METRICS, frame)):
                for metric in metrics:
                    name = metric.name
                    if name == names.STALE:
                        stale |= _not_finite(metric)
                    elif name in losses.NAMES or name in _LOSS_COUNTS:
                        new._add_loss(metric)
                    elif (
                        name.startswith(_OURS)
                        and name != names.PROF_CALLS
                        and (functions or name != names.PROF_DURATION)
                    ):
                        new._add(name, metric)
        new.losses |= stale
        return new

    def _add_loss(self, metric: Any) -> None:
        for reading in readings_of(metric, buckets=False):
            name = reading.name.removesuffix(names.DISTRIBUTION_SUFFIX)
            series = Series.of(name, reading.own_attributes)
            if reading.kind == "gauge":
                self.losses[series] = reading.value
                extremes = [(e.time_unix_nano / 1e9, e.as_double) for e in reading.extremes]
                self.loss_extremes[series] = extremes
            elif reading.name in _LOSS_COUNTS:
                before = self.loss_counts.get(series, 0) if reading.is_delta else 0
                self.loss_counts[series] = before + reading.value.total
                self.is_delta |= reading.is_delta

    def _add(self, name: str, metric: Any) -> None:
        kind = metric.WhichOneof("data") or "gauge"
        data = getattr(metric, kind)
        is_delta = kind != "gauge" and data.aggregation_temporality == AGGREGATION_TEMPORALITY_DELTA
        self.is_delta |= is_delta
        for point in data.data_points:
            label = next((plain_value(a.value) for a in point.attributes if a.key in _LABELS), None)
            key = (name, label if isinstance(label, str | int) else None)
            if kind in ("gauge", "sum"):
                before = self.values.get(key, 0) if is_delta else 0
                self.values[key] = before + (point.as_double or point.as_int)
            else:
                count, spent = self.timings.get(key, (0, 0.0)) if is_delta else (0, 0.0)
                self.timings[key] = (count + point.count, spent + point.sum)
            if name == names.STEPS and not is_delta:
                self.first_step_at = point.start_time_unix_nano / 1e9


def _not_finite(metric: Any) -> dict[Series, float]:
    """Such a value is kept out of its gauge, which goes on showing the last good one."""
    found = {}
    for mark in readings_of(metric, buckets=False):
        if mark.value and mark.label in losses.NAMES:
            value = float(mark.attributes.pop(names.METRIC_VALUE))
            found[Series.of(mark.label, mark.own_attributes)] = value
    return found


def _snapshots(frames: Iterable[Frame]) -> Iterator[list[Frame]]:
    return (list(found) for _, found in groupby(frames, key=lambda frame: frame.time_ns))


def history(streams: Streams, writer: str, most: int) -> list[Totals]:
    """About `most` moments, spread evenly over the process's life."""
    exports = streams.get((writer, Category.METRICS), ())
    newest = [frame for _, frame in reader.last_snapshot(exports)]
    is_delta = bool(newest) and Totals().after(newest, True).is_delta
    first = next((frame for segment in exports for frame in reader.read_frames(segment)), None)
    gap_ns = (newest[0].time_ns - first.time_ns) / most if newest and first else 0
    found: dict[int, Totals] = {}
    # A short run has few exports, and still has the snapshots between them.
    for category in (Category.METRICS, *(() if is_delta or gap_ns > 2e9 else [Category.INTERIM])):
        segments, totals, due = streams.get((writer, category), ()), Totals(), 0.0
        for frames in _snapshots(f for segment in segments for f in reader.read_frames(segment)):
            time_ns = frames[0].time_ns
            is_due = time_ns >= due or (bool(newest) and time_ns == newest[0].time_ns)
            if is_due or is_delta:
                totals = totals.after(frames, True)
            if is_due:
                found[time_ns], due = totals, time_ns + gap_ns
    return [found[time_ns] for time_ns in sorted(found)]


class Recent:
    """A process's totals now and a little earlier, read from the end of its journal."""

    def __init__(self, writer: str) -> None:
        self.now, self.before = Totals(), Totals()
        self._writer, self._follower = writer, reader.StreamReader()
        self._exports = deque([Totals()], maxlen=_RECENT_SNAPSHOTS)

    def update(self, streams: Streams, looks_back: bool) -> None:
        interim, exports = (
            streams.get((self._writer, kind), ()) for kind in (Category.INTERIM, Category.METRICS)
        )
        earlier = ([frame for _, frame in found] for found in reader.snapshots(exports))
        exported = next(earlier, [])
        between = [frame for _, frame in reader.last_snapshot(interim)]
        newest = max(exported, between, key=lambda frames: frames[0].time_ns if frames else 0)
        if not newest or newest[0].time_ns / 1e9 == self.now.time:
            return
        was_delta, self.now = self.now.is_delta, Totals().after(newest, False)
        if was_delta or self.now.is_delta:
            while frames := self._follower.read(exports, 2**22):
                for snapshot in _snapshots(frames):
                    self._exports.append(self._exports[-1].after(snapshot, False))
            self.before, self.now = self._exports[0], self._exports[-1]
            self.now = self.now.after(between, False) if newest is between else self.now
            self.now.is_delta = True
        elif looks_back:
            for _, frames in zip(range(_RECENT_SNAPSHOTS), earlier, strict=False):
                exported = frames
                if self.now.time - frames[0].time_ns / 1e9 >= _RECENT_S:
                    break
            self.before = Totals().after(exported, False) if exported else Totals()

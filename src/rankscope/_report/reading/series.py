"""Decoding metrics, and adding up each series. Only this file sums delta temporality."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from opentelemetry.proto.metrics.v1.metrics_pb2 import (
    AGGREGATION_TEMPORALITY_DELTA,
    Exemplar,
    ExponentialHistogramDataPoint,
    HistogramDataPoint,
    Metric,
    NumberDataPoint,
)

from rankscope._base import names
from rankscope._base.histogram import merge
from rankscope._base.records import Attributes, Buckets, Distribution, Kind
from rankscope._export.journal.frames import Frame
from rankscope._export.otlp.messages import plain_attributes
from rankscope._report.reading import decoding

OUR_PREFIXES = (names.LIFECYCLE_PREFIX, "process.", "hw.")
"""The metrics whose names start with one of these are rankscope's. The rest are the user's."""

_NO_BUCKETS = Buckets(0, ())
_NO_VALUES = Distribution(0, 0.0, 0.0, 0.0, _NO_BUCKETS)
_SAYS_WHICH_RANK = (names.RANK, names.HARDWARE_ID, names.HARDWARE_TYPE)


class TimedValue(NamedTuple):
    time: float
    value: float


@dataclass(slots=True)
class Reading:
    """The state of one series: a gauge's last value, or the total of a counter or a histogram."""

    name: str
    kind: Kind
    unit: str
    attributes: Attributes
    start: float
    is_delta: bool
    """Whether the journal stores the series as changes. The reading is their sum all the same."""
    value: float = 0
    histogram: Distribution = _NO_VALUES
    exemplars: Sequence[Exemplar] = ()

    @property
    def extremes(self) -> list[TimedValue]:
        """A gauge's highs and lows since the export before."""
        return [TimedValue(each.time_unix_nano / 1e9, each.as_double) for each in self.exemplars]

    @property
    def rank(self) -> int | None:
        """The rank that a supervisor's reading is about, if any."""
        return self.attributes.get(names.RANK)

    @property
    def nonfinite(self) -> str | None:
        """`nan`, `inf` or `-inf`, if this is a stale flag.

        Such a value is kept out of its gauge, which goes on showing the last finite one. A flag
        with the gauge's `label` and `own_attributes` is 1 for as long as that lasts.
        """
        return self.attributes[names.METRIC_VALUE] if self.name == names.STALE else None

    @property
    def label(self) -> str:
        """The metric's name as the user gave it."""
        original = self.attributes.get(names.METRIC_NAME)
        return self.name if self.name == names.NONFINITE or not original else str(original)

    def own_attributes(self, of_supervisor: bool = False) -> Attributes:
        """Return the attributes that tell this series from the rank's others of the same label."""
        if not self.attributes:
            return {}
        hidden = [*_SAYS_WHICH_RANK] if of_supervisor else []
        group = self.attributes.get(names.GROUP)
        if group == names.DEFAULT_GROUP or self.label.startswith(f"{group}."):
            hidden.append(names.GROUP)
        if self.name != names.NONFINITE:
            hidden.append(names.METRIC_NAME)
        if self.name == names.STALE:
            hidden.append(names.METRIC_VALUE)
        return {key: value for key, value in self.attributes.items() if key not in hidden}


def _histogram(
    point: HistogramDataPoint | ExponentialHistogramDataPoint, buckets: bool
) -> Distribution:
    totals = (point.count, point.sum, point.min, point.max)
    if not buckets:
        return Distribution(*totals, _NO_BUCKETS)
    if isinstance(point, HistogramDataPoint):
        counts = Buckets(0, list(point.bucket_counts))
        return Distribution(*totals, counts, bounds=list(point.explicit_bounds))
    positive, negative = (
        Buckets(side.offset, side.bucket_counts[:]) for side in (point.positive, point.negative)
    )
    return Distribution(*totals, positive, negative, point.zero_count, point.scale)


def _decode(metric: Metric, buckets: bool) -> Iterator[Reading]:
    name, unit, field = metric.name, metric.unit, metric.WhichOneof("data") or "gauge"
    kind: Kind = "gauge" if field == "gauge" else "counter" if field == "sum" else "histogram"
    data = getattr(metric, field)
    is_delta = kind != "gauge" and data.aggregation_temporality == AGGREGATION_TEMPORALITY_DELTA
    point: NumberDataPoint | HistogramDataPoint | ExponentialHistogramDataPoint
    for point in data.data_points:
        attributes, start = plain_attributes(point.attributes), point.start_time_unix_nano / 1e9
        reading = Reading(name, kind, unit, attributes, start, is_delta)
        if isinstance(point, NumberDataPoint):
            reading.value = point.as_double if point.HasField("as_double") else point.as_int
            reading.exemplars = point.exemplars if kind == "gauge" else ()
        else:
            reading.histogram = _histogram(point, buckets)
        yield reading


class SeriesTotals:
    """The running total of each of one process's series.

    Under cumulative temporality one snapshot is enough. Under delta temporality every export must
    be added, and an interim snapshot only to a `copy`, since the next export repeats its changes.
    """

    def __init__(self, wanted: Callable[[str], bool] = bool, buckets: bool = True) -> None:
        """`wanted` picks metrics by name. Leaving out the histograms' `buckets` saves time."""
        self.time = 0.0
        self._wanted, self._buckets = wanted, buckets
        self._series: dict[tuple[str, str], Reading] = {}

    @property
    def readings(self) -> list[Reading]:
        return list(self._series.values())

    def add(self, frames: Iterable[Frame]) -> list[Reading]:
        """Add frames in the order written, and return the new state of each series in them."""
        changed: dict[tuple[str, str], Reading] = {}
        for frame in frames:
            self.time = frame.time_ns / 1e9
            metrics = (each for scope in decoding.metric_scopes(frame) for each in scope.metrics)
            for metric in (each for each in metrics if self._wanted(each.name)):
                for reading in _decode(metric, self._buckets):
                    key = (reading.name, repr(reading.attributes))
                    if reading.is_delta and (before := self._series.get(key)):
                        reading.start, reading.value = before.start, before.value + reading.value
                        if reading.kind == "histogram":
                            reading.histogram = merge(before.histogram, reading.histogram)
                    changed[key] = self._series[key] = reading
        return list(changed.values())

    def copy(self) -> "SeriesTotals":
        other = SeriesTotals(self._wanted, self._buckets)
        other.time, other._series = self.time, dict(self._series)
        return other

"""Aggregating metrics.

Recording a value only appends it to a `Feed`. Later, the feed is folded: its values are added to
their series in bulk.
"""

import threading
import time
from collections.abc import Callable, Iterator, Sequence

from rankscope._base import names
from rankscope._base.histogram import DEFAULT_BOUNDS, SECONDS_BOUNDS, Histogram, add_up
from rankscope._base.job.identity import process_kind
from rankscope._base.records import Attributes, Distribution, Exemplar, Kind, Point, Snapshot
from rankscope._base.settings import Settings, is_enabled
from rankscope._base.values import INT64
from rankscope._telemetry.extremes import Extremes, Outline, ValueBatch
from rankscope._telemetry.sorting import ascending
from rankscope._telemetry.value_log import ValueLog, ValueQueue

_MAX_EXEMPLARS = 4
# A period of a gauge's extremes is at least this long. With many busy gauges the periods grow, so
# that all gauges together make at most `_PERIODS_PER_S`.
_SHORTEST_PERIOD_NS = 40_000_000
_PERIODS_PER_S = 100
_MAX_OUTLINES = 16
_folding = threading.local()


def outside_fold(action: Callable[[], object]) -> None:
    """Call `action` now, or after the fold that this thread is in the middle of.

    A signal handler that flushes needs this, since the flush waits for the lock that the fold
    holds.
    """
    deferred = getattr(_folding, "deferred", None)
    if deferred is None:
        action()
    else:
        deferred.append(action)


class MetricSeries:
    """The aggregated values of one metric with one set of attributes."""

    def __init__(
        self,
        name: str,
        kind: Kind,
        unit: str,
        attributes: Attributes,
        bounds: Sequence[float] | None,
    ) -> None:
        self.name, self.kind, self.unit, self.attributes = name, kind, unit, attributes
        self._bounds = bounds
        self._point: Point | None = None
        # These totals of a histogram are never reset, even with delta temporality.
        self.lifetime_count, self.lifetime_sum = 0, 0.0
        self.extremes: Extremes | None = None
        self.restart(time.time_ns())

    def restart(self, start_ns: int) -> None:
        self._start_ns = start_ns
        self.value: int | float = 0
        self.histogram = Histogram(self._bounds)
        self._exemplars: tuple[Exemplar, ...] = ()
        self._point = None
        self.changed = False

    def add(self, values: Sequence[float]) -> None:
        """Add values. A histogram needs them sorted, and the other kinds in order of time."""
        if self.kind == "histogram":
            before = self.histogram.sum
            self.histogram.add(values)
            self.lifetime_count += len(values)
            self.lifetime_sum += self.histogram.sum - before
        else:
            self.value = add_up(self.value, values) if self.kind == "counter" else values[-1]
        self.changed = True

    def add_exemplar(self, exemplar: Exemplar) -> None:
        """Add an exemplar, and keep only the largest of the earlier ones."""
        slowest = sorted(self._exemplars, key=lambda kept: kept.value)[1 - _MAX_EXEMPLARS :]
        self._exemplars = (*sorted(slowest), exemplar)

    def last_distribution(self) -> Distribution | None:
        """Return the histogram as it was last read. This is safe without the registry's lock."""
        point = self._point
        return point.value if point and isinstance(point.value, Distribution) else None

    def read(self) -> Point | None:
        if self.changed:
            self.changed = False
            value: int | float | Distribution
            if self.kind == "histogram":
                value = self.histogram.read(self._exemplars)
            else:
                value = self.value if -INT64 <= self.value < INT64 else float(self.value)
            self._point = Point(
                self.name, self.kind, self.unit, self.attributes, self._start_ns, value
            )
        return self._point


class Feed:
    """Values that wait to be aggregated. `pending.append` is atomic, so recording takes no lock."""

    def __init__(self, series: Sequence[MetricSeries], tally: MetricSeries | None) -> None:
        self.pending: list[float] = []
        self.series = series
        self.tally = tally
        self.folded_ns = time.time_ns()
        self.log: ValueLog | None = None
        """Set for a gauge, if there is a journal."""

    def log_value(self, value: float, step: int, at: float | None = None) -> None:
        """Keep a value for the journal, finite or not. `step` is as in `Columns.steps`."""
        if self.log:
            self.log.rows.extend((value, at or time.time(), step))

    @property
    def waiting(self) -> int:
        return max(len(self.pending), len(self.log.rows) // 3 if self.log else 0)


class Registry:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._series: dict[object, MetricSeries] = {}
        self._feeds: list[Feed] = []
        self._outlines: dict[MetricSeries, Outline] = {}
        self._shortest_period_ns = _SHORTEST_PERIOD_NS
        self._all_folded_ns = 0
        self._lock = threading.Lock()
        self.changed = False
        # A supervisor has no steps, and torch's agent puts the same gauges ten times a second.
        has_values = settings.directory and process_kind() != "agent" and is_enabled("values")
        self.values = ValueQueue() if has_values else None
        self.observers: list[Callable[[Point, Sequence[float]], None]] = []
        self._stamp_ns, self._stamped_at = time.time_ns(), time.monotonic_ns()

    def series(self, name: str, kind: Kind, unit: str, attributes: Attributes) -> MetricSeries:
        key = (name, frozenset(attributes.items()))
        if key not in self._series:
            bounds = SECONDS_BOUNDS if unit == "s" else DEFAULT_BOUNDS
            explicit = bounds if self._settings.explicit_buckets else None
            self._series.setdefault(key, MetricSeries(name, kind, unit, attributes, explicit))
        return self._series[key]

    def feed(self, *series: MetricSeries, tally: MetricSeries | None = None) -> Feed:
        """Make a feed into `series`. If given, the counter `tally` counts the feed's values."""
        feed = Feed(series, tally)
        for each in series:
            if each.kind == "gauge" and self.values:
                feed.log = ValueLog(each.name, each.attributes, self.values)
            if each.kind == "gauge" and each.extremes is None:
                each.extremes = Extremes(feed.folded_ns)
                is_vital = "loss" in each.name.lower() or each.name == names.STALE
                if is_vital and len(self._outlines) < _MAX_OUTLINES:
                    self._outlines[each] = Outline(feed.folded_ns)
        self._feeds.append(feed)
        return feed

    def record(
        self, name: str, kind: Kind, value: float, attributes: Attributes, unit: str = ""
    ) -> None:
        """Record one of rankscope's own counters or gauges, for values that come rarely."""
        self._add(self.series(name, kind, unit, attributes), [value])

    def fold(self, feed: Feed) -> None:
        """Move a feed's pending values into its series, unless another thread is folding."""
        if self._lock.locked() or getattr(_folding, "deferred", None) is not None:
            return
        try:
            _folding.deferred = []
            with self._lock:
                self._fold(feed)
                if feed.log:
                    feed.log.pack()
        finally:
            deferred, _folding.deferred = _folding.deferred, None
            for action in deferred or ():
                action()

    def fold_all(self, pace: Callable[[], None]) -> None:
        began_ns = time.time_ns()
        feeds = [feed for feed in list(self._feeds) if feed.pending]
        busy = sum(len(f.pending) > 2 for f in feeds for series in f.series if series.extremes)
        self._shortest_period_ns = max(busy * 10**9 // _PERIODS_PER_S, _SHORTEST_PERIOD_NS)
        for feed in feeds:
            with self._lock:
                self._fold(feed)
            pace()
        self._all_folded_ns = began_ns

    def take_values(self, pace: Callable[[], None]) -> Iterator[Snapshot]:
        """Yield the gauges' single values since the last call, for the journal."""
        for log in (feed.log for feed in list(self._feeds) if feed.log and feed.log.rows):
            with self._lock:
                log.pack()
            pace()
        yield from self.values.snapshots() if self.values else ()

    def snapshot(self, pace: Callable[[], None], exporting: bool) -> Snapshot:
        """Read every series. With delta temporality, `exporting` also starts a new interval."""
        points: list[Point] = []
        extremes = {}
        now = self._stamp()
        self.changed = False
        for series in list(self._series.values()):
            with self._lock:
                if point := series.read():
                    points.append(point)
                    if found := self._read_extremes(series, exporting):
                        extremes[point.series] = found
                    if exporting and self._settings.delta and series.kind != "gauge":
                        series.restart(now)
            pace()
        return Snapshot(now, points, self._settings.delta, extremes)

    def _read_extremes(self, series: MetricSeries, exporting: bool) -> list[Exemplar]:
        """Return a gauge's extremes since the last export.

        An interim snapshot of a loss also has its outline, so that a reader can draw the whole
        curve without reading every export.
        """
        if series.extremes is None:
            return []
        found, outline = series.extremes.read(), self._outlines.get(series)
        if not exporting:
            return outline.read() + found if outline else found
        if outline and found:
            outline.add(series.extremes.periods)
        series.extremes.periods.clear()
        return found

    def _stamp(self) -> int:
        """Return the time, but never an earlier one than before, which a backend would refuse.

        After the clock has been set back, the result advances at half speed until the clock catches
        up.
        """
        before, self._stamped_at = self._stamped_at, time.monotonic_ns()
        self._stamp_ns = max(time.time_ns(), self._stamp_ns + (self._stamped_at - before) // 2)
        return self._stamp_ns

    def _fold(self, feed: Feed) -> None:
        values = feed.pending[:]
        if not values:
            return
        del feed.pending[: len(values)]
        now, ordered = time.time_ns(), None
        since, feed.folded_ns = min(max(feed.folded_ns, self._all_folded_ns), now), now
        if any(series.kind == "histogram" for series in feed.series):
            # Only `@prof`'s feeds have a tally, and their values are all floats.
            ordered = ascending(values) if feed.tally else sorted(values)
        for series in feed.series:
            self._add(series, ordered if ordered and series.kind == "histogram" else values)
            if series.extremes:
                series.extremes.add(
                    ValueBatch(values, since, now, ordered), self._shortest_period_ns
                )
        if feed.tally:
            self._add(feed.tally, [len(values)])

    def _add(self, series: MetricSeries, values: Sequence[float]) -> None:
        series.add(values)
        self.changed = True
        for observe in self.observers:
            observe(Point(series.name, series.kind, series.unit, series.attributes, 0, 0), values)

"""The immutable records that carry telemetry from an instrument to a destination."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

Attributes = dict[str, Any]
Signal = Literal["logs", "metrics", "traces"]
Kind = Literal["counter", "gauge", "histogram"]

SIGNALS: tuple[Signal, ...] = ("logs", "metrics", "traces")

# These are OpenTelemetry's severity numbers. Zero means that the severity is unknown.
DEBUG, INFO, WARN, ERROR, FATAL = 5, 9, 13, 17, 21
SEVERITY_TEXT = {0: "", DEBUG: "DEBUG", INFO: "INFO", WARN: "WARN", ERROR: "ERROR", FATAL: "FATAL"}


class SpanRef(NamedTuple):
    trace_id: int
    span_id: int
    sampled: bool = True


NO_SPAN = SpanRef(0, 0)


class Log(NamedTuple):
    time_ns: int
    severity: int
    body: str
    attributes: Attributes
    event_name: str = ""
    span: SpanRef = NO_SPAN


class Lines(NamedTuple):
    """Log records from one file. They are stored by column, because there can be very many."""

    times_ns: Sequence[int]
    severities: Sequence[int]
    bodies: Sequence[str]
    attributes: Attributes
    span: SpanRef = NO_SPAN

    def logs(self) -> Iterator[Log]:
        for time_ns, severity, body in zip(
            self.times_ns, self.severities, self.bodies, strict=True
        ):
            yield Log(time_ns, severity, body, self.attributes, "", self.span)


class SpanEvent(NamedTuple):
    time_ns: int
    name: str
    attributes: Attributes


class Span(NamedTuple):
    name: str
    ref: SpanRef
    parent_id: int
    start_ns: int
    end_ns: int
    attributes: Attributes
    events: Sequence[SpanEvent] = ()
    links: Sequence[SpanRef] = ()
    error: str | None = None
    dropped_events: int = 0
    lifecycle: bool = False


class Exemplar(NamedTuple):
    time_ns: int
    value: float
    span: SpanRef


class Buckets(NamedTuple):
    offset: int
    counts: Sequence[int]


class Distribution(NamedTuple):
    """A histogram's state. If `bounds` is set, `positive` holds the counts of explicit buckets."""

    total: int
    sum: float
    min: float
    max: float
    positive: Buckets
    negative: Buckets = Buckets(0, ())
    zeros: int = 0
    scale: int = 0
    bounds: Sequence[float] | None = None
    exemplars: Sequence[Exemplar] = ()


class Point(NamedTuple):
    name: str
    kind: Kind
    unit: str
    attributes: Attributes
    start_ns: int
    value: int | float | Distribution

    @property
    def series(self) -> tuple[str, int]:
        """A key for the point's series. All of its points share one dictionary of attributes."""
        return self.name, id(self.attributes)


class Snapshot(NamedTuple):
    """The value of every metric series at one time."""

    time_ns: int
    points: Sequence[Point]
    delta: bool = False
    extremes: Mapping[tuple[str, int], Sequence[Exemplar]] = {}
    """Each gauge's highs and lows since the last export, by `Point.series`."""

    def by_name(self) -> list[list[Point]]:
        metrics: dict[str, list[Point]] = {}
        for point in self.points:
            metrics.setdefault(point.name, []).append(point)
        return list(metrics.values())


class Encoded(NamedTuple):
    """A serialized OTLP export request, and how many records, spans or points it holds."""

    payload: bytes
    items: int


def each_log(batch: Sequence[Log | Lines]) -> Iterator[Log]:
    for item in batch:
        if isinstance(item, Lines):
            yield from item.logs()
        else:
            yield item


def count_items(item: Log | Lines | Span | Snapshot | Encoded) -> int:
    if isinstance(item, Encoded):
        return item.items
    if isinstance(item, Lines):
        return len(item.bodies)
    return len(item.points) if isinstance(item, Snapshot) else 1


def take(queue: deque[Any], most: int) -> list[Any]:
    """Pop up to `most` items from a queue that other threads may be changing too."""
    taken = []
    try:
        for _ in range(most):
            taken.append(queue.popleft())
    except IndexError:
        pass
    return taken

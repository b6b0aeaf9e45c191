"""Encoding log records, spans and metrics as OTLP export requests."""

from collections.abc import Callable, Sequence
from typing import Any

from opentelemetry.proto.logs.v1.logs_pb2 import LogRecord
from opentelemetry.proto.metrics.v1 import metrics_pb2

from rankscope import __version__
from rankscope._base import names
from rankscope._base.job.identity import Identity
from rankscope._base.records import (
    Attributes,
    Distribution,
    Encoded,
    Lines,
    Log,
    Point,
    Signal,
    Snapshot,
    Span,
    count_items,
)
from rankscope._export.otlp.fields import add_attributes, set_log, set_point, set_span
from rankscope._export.otlp.messages import SCHEMAS, halve, item_lists

# This is a quarter of what a gRPC server accepts by default.
MAX_REQUEST_BYTES = 2**20

Pace = Callable[[], None]


def no_pause() -> None:
    pass


def _add_lines(records: Any, lines: Lines, pace: Pace) -> None:
    # Copying a record that already has the shared attributes takes under half the time of filling
    # in a new one, and a job can print hundreds of thousands of lines.
    blanks = {severity: LogRecord() for severity in set(lines.severities)}
    for severity, record in blanks.items():
        set_log(record, Log(0, severity, "", lines.attributes, "", lines.span))
    for time_ns, severity, body in zip(lines.times_ns, lines.severities, lines.bodies, strict=True):
        record = blanks[severity]
        record.time_unix_nano = record.observed_time_unix_nano = time_ns
        record.body.string_value = body
        records.append(record)
        pace()


def _data_of(metric: Any, point: Point, delta: bool) -> Any:
    """Return the part of a metric message that holds points of this kind."""
    if point.kind == "gauge":
        return metric.gauge
    if isinstance(point.value, Distribution):
        data = metric.exponential_histogram if point.value.bounds is None else metric.histogram
    else:
        data = metric.sum
        data.is_monotonic = True
    data.aggregation_temporality = (
        metrics_pb2.AGGREGATION_TEMPORALITY_DELTA
        if delta
        else metrics_pb2.AGGREGATION_TEMPORALITY_CUMULATIVE
    )
    return data


def _add_snapshot(metrics: Any, snapshot: Snapshot, pace: Pace) -> None:
    for points in snapshot.by_name():
        metric = metrics.add(name=points[0].name, unit=points[0].unit)
        data_points = _data_of(metric, points[0], snapshot.delta).data_points
        for point in points:
            target = data_points.add(time_unix_nano=snapshot.time_ns)
            set_point(target, point)
            for extreme in snapshot.extremes.get(point.series, ()):
                target.exemplars.add(time_unix_nano=extreme.time_ns, as_double=extreme.value)
            pace()


def _empty_request(signal: Signal, resource: Attributes) -> bytes:
    schema = SCHEMAS[signal]
    request = schema.request()
    group = getattr(request, schema.resources).add()
    add_attributes(group.resource.attributes, resource)
    scope = getattr(group, schema.scopes).add().scope
    scope.name, scope.version = names.SCOPE, __version__
    return bytes(request.SerializeToString())


class Encoder:
    """Encodes one process's telemetry. Any thread may use it."""

    def __init__(self, identity: Identity) -> None:
        self._identity = identity
        self._empty_requests: dict[Signal, tuple[Attributes, bytes]] = {}

    def encode(self, signal: Signal, batch: Sequence[Any], pace: Pace = no_pause) -> list[Encoded]:
        """Return requests of at most `MAX_REQUEST_BYTES`, unless a single item is larger."""
        request = self._new_request(signal)
        [(_, items)] = item_lists(signal, request)
        for item in batch:
            if isinstance(item, Log):
                set_log(items.add(), item)
            elif isinstance(item, Span):
                set_span(items.add(), item)
            elif isinstance(item, Lines):
                _add_lines(items, item, pace)
            else:
                _add_snapshot(items, item, pace)
            pace()
        count = sum(map(count_items, batch))
        return _fit(signal, Encoded(request.SerializeToString(), count)) if count else []

    def _new_request(self, signal: Signal) -> Any:
        # The resource is larger than most events, so it is encoded again only when it changes.
        resource = self._identity.attributes
        encoded_for, payload = self._empty_requests.get(signal, (None, b""))
        if encoded_for is not resource:
            payload = _empty_request(signal, resource)
            self._empty_requests[signal] = resource, payload
        return SCHEMAS[signal].request.FromString(payload)


def _fit(signal: Signal, request: Encoded) -> list[Encoded]:
    """Split a request until each part is small enough to send."""
    if len(request.payload) <= MAX_REQUEST_BYTES or request.items == 1:
        return [request]
    return [part for half in halve(signal, request) for part in _fit(signal, half)]

"""Records into OTLP export requests, by filling the generated messages in place."""

from collections.abc import Callable, Sequence
from typing import Any

from opentelemetry.proto.logs.v1.logs_pb2 import ScopeLogs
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
)
from rankscope._export.otlp.fields import add_attributes, set_log, set_point
from rankscope._export.otlp.messages import SCHEMAS, halve
from rankscope._export.otlp.templates import Templates

# A quarter of what a gRPC server accepts by default.
MAX_REQUEST_BYTES = 2**20
_LINES_AT_ONCE = 256

Pace = Callable[[], None]


def no_pause() -> None:
    pass


def _blank_line(lines: Lines, severity: int) -> bytes:
    """A serialized scope with one record, which lacks only its time and its text."""
    scope = ScopeLogs()
    set_log(scope.log_records.add(), Log(0, severity, "", lines.attributes, "", lines.span))
    return scope.SerializeToString()


def _add_lines(scope: Any, lines: Lines, pace: Pace) -> None:
    # Parsing many blank records at once costs far less than adding each.
    blanks = {severity: _blank_line(lines, severity) for severity in set(lines.severities)}
    records = scope.log_records
    for start in range(0, len(lines.bodies), _LINES_AT_ONCE):
        part, known = slice(start, start + _LINES_AT_ONCE), len(records)
        scope.MergeFromString(b"".join(map(blanks.__getitem__, lines.severities[part])))
        for record, time_ns, text in zip(
            records[known:], lines.times_ns[part], lines.bodies[part], strict=True
        ):
            record.time_unix_nano = record.observed_time_unix_nano = time_ns
            record.body.string_value = text
        pace()


def _data_of(metric: Any, point: Point, delta: bool) -> Any:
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


def _blank_request(signal: Signal, resource: Attributes) -> bytes:
    schema = SCHEMAS[signal]
    request = schema.request()
    group = getattr(request, schema.resources).add()
    add_attributes(group.resource.attributes, resource)
    scope = getattr(group, schema.scopes).add().scope
    scope.name, scope.version = names.SCOPE, __version__
    return bytes(request.SerializeToString())


class _Blanks:
    """For one resource: each signal's request with no items in it, and the templates."""

    def __init__(self, resource: Attributes) -> None:
        self.resource = resource
        self.requests = {signal: _blank_request(signal, resource) for signal in SCHEMAS}
        self.templates = Templates(self.requests["logs"])


class Encoder:
    def __init__(self, identity: Identity) -> None:
        self._identity = identity
        self._blanks = _Blanks(identity.attributes)
        # By series: its last point, and that point serialized. Most have not changed since.
        self._points: dict[tuple[str, int], tuple[Point, bytes]] = {}

    def encode(self, signal: Signal, batch: Sequence[Any], pace: Pace = no_pause) -> list[Encoded]:
        """Requests of at most `MAX_REQUEST_BYTES`, unless a single item is larger."""
        blanks = self._current()
        request = SCHEMAS[signal].request.FromString(blanks.requests[signal])
        if signal == "logs":
            scope = request.resource_logs[0].scope_logs[0]
            for item in batch:
                if type(item) is Log:
                    blanks.templates.add_log(scope.log_records, item)
                    pace()
                else:
                    _add_lines(scope, item, pace)
            count = len(scope.log_records)
        elif signal == "traces":
            spans = request.resource_spans[0].scope_spans[0].spans
            for span in batch:
                blanks.templates.add_span(spans, span)
                pace()
            count = len(batch)
        else:
            for snapshot in batch:
                self._add_snapshot(request.resource_metrics[0].scope_metrics[0], snapshot, pace)
            count = sum(len(snapshot.points) for snapshot in batch)
        return _fit(signal, Encoded(request.SerializeToString(), count)) if count else []

    def encode_log(self, log: Log) -> bytes:
        """The same request as `encode` gives for this one record, at less cost."""
        return self._current().templates.log_request(log)

    def _current(self) -> _Blanks:
        if self._blanks.resource is not self._identity.attributes:
            self._blanks = _Blanks(self._identity.attributes)
        return self._blanks

    def _add_snapshot(self, scope: Any, snapshot: Snapshot, pace: Pace) -> None:
        for points in snapshot.by_name():
            metric = scope.metrics.add(name=points[0].name, unit=points[0].unit)
            add = _data_of(metric, points[0], snapshot.delta).data_points.add
            for point in points:
                target = add()
                self._set_point(target, point)
                target.time_unix_nano = snapshot.time_ns
                for extreme in snapshot.extremes.get(point.series, ()):
                    target.exemplars.add(time_unix_nano=extreme.time_ns, as_double=extreme.value)
                pace()

    def _set_point(self, target: Any, point: Point) -> None:
        series = point.series
        last = self._points.get(series)
        if last and last[0] is point:
            target.MergeFromString(last[1])
            return
        set_point(target, point)
        self._points[series] = (point, target.SerializeToString())


def _fit(signal: Signal, request: Encoded) -> list[Encoded]:
    if len(request.payload) <= MAX_REQUEST_BYTES or request.items == 1:
        return [request]
    return [part for half in halve(signal, request) for part in _fit(signal, half)]

"""Records into OTLP export requests, by filling the generated messages in place."""

from collections.abc import Callable, Sequence
from typing import Any

from opentelemetry.proto.logs.v1.logs_pb2 import LogRecord
from opentelemetry.proto.metrics.v1 import metrics_pb2
from opentelemetry.proto.trace.v1.trace_pb2 import SPAN_FLAGS_CONTEXT_HAS_IS_REMOTE_MASK, Status
from opentelemetry.proto.trace.v1.trace_pb2 import Span as SpanMessage

from rankscope import __version__
from rankscope import _names as names
from rankscope._core.identity import Identity
from rankscope._core.records import (
    SEVERITY_TEXT,
    Attributes,
    Distribution,
    Encoded,
    Lines,
    Log,
    Point,
    Signal,
    Snapshot,
    Span,
    SpanRef,
)
from rankscope._otlp.messages import SHAPES, halve

# A quarter of what a gRPC server accepts by default.
MAX_REQUEST_BYTES = 2**20
_SAMPLED = 1
_MAX_TEMPLATES, _MAX_TEMPLATE_BYTES = 256, 2048

_templates: dict[tuple[object, ...], tuple[bytes, tuple[object, ...]]] = {}

Pace = Callable[[], None]


def no_pause() -> None:
    pass


def _set_value(target: Any, value: Any) -> None:
    kind = type(value)
    if kind is str:
        target.string_value = value
    elif kind is int:
        target.int_value = value
    elif kind is float:
        target.double_value = value
    elif kind is bool:
        target.bool_value = value
    elif kind is list:
        target.array_value.SetInParent()
        for item in value:
            _set_value(target.array_value.values.add(), item)
    elif kind is dict:
        target.kvlist_value.SetInParent()
        _add_attributes(target.kvlist_value.values, value)
    else:
        target.SetInParent()


def _add_attributes(target: Any, attributes: Attributes) -> None:
    for key, value in attributes.items():
        _set_value(target.add(key=key).value, value)


def _fill_attributes(message: Any, attributes: Attributes) -> None:
    """For an empty message. Events repeat their keys, so start from the first with these keys."""
    shape, values = (type(message), *attributes), attributes.values()
    if template := _templates.get(shape):
        message.MergeFromString(template[0])
        pairs = message.attributes
        for index, (first, value) in enumerate(zip(template[1], values, strict=True)):
            if value is not first and (type(value) is not str or value != first):
                if value is None:
                    pairs[index].value.Clear()
                _set_value(pairs[index].value, value)
        return
    _add_attributes(message.attributes, attributes)
    flat = not any(type(value) in (list, dict) for value in values)
    if flat and len(_templates) < _MAX_TEMPLATES and message.ByteSize() <= _MAX_TEMPLATE_BYTES:
        _templates[shape] = (message.SerializeToString(), tuple(values))


def _set_ids(target: Any, ref: SpanRef) -> None:
    target.trace_id = ref.trace_id.to_bytes(16, "big")
    target.span_id = ref.span_id.to_bytes(8, "big")


def _set_context(record: Any, item: Log | Lines) -> None:
    _fill_attributes(record, item.attributes)
    if item.span.span_id:
        _set_ids(record, item.span)
        record.flags = _SAMPLED


def _add_log(records: Any, log: Log) -> None:
    record = records.add()
    _set_context(record, log)
    record.time_unix_nano = record.observed_time_unix_nano = log.time_ns
    record.severity_number = log.severity
    record.severity_text = SEVERITY_TEXT[log.severity]
    record.event_name = log.event_name
    record.body.string_value = log.body


def _add_lines(records: Any, lines: Lines, pace: Pace) -> None:
    # Copying a filled record costs far less than filling in its attributes again.
    record: Any = LogRecord()
    _set_context(record, lines)
    body, append, level = record.body, records.append, 0
    for start in range(0, len(lines.bodies), 256):
        part = slice(start, start + 256)
        for time_ns, severity, text in zip(
            lines.times_ns[part], lines.severities[part], lines.bodies[part], strict=True
        ):
            if severity != level:
                level = record.severity_number = severity
                record.severity_text = SEVERITY_TEXT[severity]
            record.time_unix_nano = record.observed_time_unix_nano = time_ns
            body.string_value = text
            append(record)
        pace()


def _add_span(spans: Any, span: Span) -> None:
    message = spans.add()
    _set_ids(message, span.ref)
    if span.parent_id:
        message.parent_span_id = span.parent_id.to_bytes(8, "big")
    message.name = span.name
    message.kind = SpanMessage.SPAN_KIND_INTERNAL
    message.flags = SPAN_FLAGS_CONTEXT_HAS_IS_REMOTE_MASK | _SAMPLED
    message.start_time_unix_nano = span.start_ns
    message.end_time_unix_nano = span.end_ns
    if span.attributes:
        _add_attributes(message.attributes, span.attributes)
    for event in span.events:
        entry = message.events.add()
        _fill_attributes(entry, event.attributes)
        entry.time_unix_nano = event.time_ns
        entry.name = event.name
    if span.dropped_events:
        message.dropped_events_count = span.dropped_events
    for link in span.links:
        _set_ids(message.links.add(), link)
    if span.error is not None:
        message.status.code = Status.STATUS_CODE_ERROR
        message.status.message = span.error


def _set_distribution(target: Any, reading: Distribution) -> None:
    target.count, target.sum = reading.total, reading.sum
    target.min, target.max = reading.min, reading.max
    if reading.bounds is not None:
        target.explicit_bounds.extend(reading.bounds)
        target.bucket_counts.extend(reading.positive.counts)
    else:
        target.scale, target.zero_count = reading.scale, reading.zeros
        for field in ("positive", "negative"):
            offset, counts = getattr(reading, field)
            if counts:
                side = getattr(target, field)
                side.offset = offset
                side.bucket_counts.extend(counts)
    for exemplar in reading.exemplars:
        entry = target.exemplars.add(time_unix_nano=exemplar.time_ns, as_double=exemplar.value)
        _set_ids(entry, exemplar.span)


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


class Encoder:
    def __init__(self, identity: Identity) -> None:
        self._identity = identity
        self._blanks: tuple[Attributes | None, dict[Signal, bytes]] = (None, {})
        # By series: its last point, and that point serialized. Most have not changed since.
        self._points: dict[tuple[str, int], tuple[Point, bytes]] = {}

    def encode(self, signal: Signal, batch: Sequence[Any], pace: Pace = no_pause) -> list[Encoded]:
        """Requests of at most `MAX_REQUEST_BYTES`, unless a single item is larger."""
        request = SHAPES[signal].request.FromString(self._blank(signal))
        if signal == "logs":
            records = request.resource_logs[0].scope_logs[0].log_records
            for item in batch:
                if type(item) is Log:
                    _add_log(records, item)
                    pace()
                else:
                    _add_lines(records, item, pace)
            count = len(records)
        elif signal == "traces":
            spans = request.resource_spans[0].scope_spans[0].spans
            for span in batch:
                _add_span(spans, span)
                pace()
            count = len(batch)
        else:
            for snapshot in batch:
                self._add_snapshot(request.resource_metrics[0].scope_metrics[0], snapshot, pace)
            count = sum(len(snapshot.points) for snapshot in batch)
        return _fit(signal, Encoded(request.SerializeToString(), count)) if count else []

    def _blank(self, signal: Signal) -> bytes:
        """A request with the resource and scope, and no items."""
        resource, blanks = self._blanks
        if resource is not self._identity.attributes:
            resource, blanks = self._blanks = (self._identity.attributes, {})
        if signal not in blanks:
            shape = SHAPES[signal]
            request = shape.request()
            group = getattr(request, shape.resources).add()
            _add_attributes(group.resource.attributes, resource or {})
            scope = getattr(group, shape.scopes).add().scope
            scope.name, scope.version = names.SCOPE, __version__
            blanks[signal] = request.SerializeToString()
        return blanks[signal]

    def _add_snapshot(self, scope: Any, snapshot: Snapshot, pace: Pace) -> None:
        for points in snapshot.by_name():
            metric = scope.metrics.add(name=points[0].name, unit=points[0].unit)
            add = _data_of(metric, points[0], snapshot.delta).data_points.add
            for point in points:
                target = add()
                self._set_point(target, point)
                target.time_unix_nano = snapshot.time_ns
                pace()

    def _set_point(self, target: Any, point: Point) -> None:
        series = (point.name, id(point.attributes))
        last = self._points.get(series)
        if last and last[0] is point:
            target.MergeFromString(last[1])
            return
        _add_attributes(target.attributes, point.attributes)
        if point.kind != "gauge":
            target.start_time_unix_nano = point.start_ns
        if isinstance(point.value, Distribution):
            _set_distribution(target, point.value)
        elif isinstance(point.value, int):
            target.as_int = point.value
        else:
            target.as_double = point.value
        self._points[series] = (point, target.SerializeToString())


def _fit(signal: Signal, request: Encoded) -> list[Encoded]:
    if len(request.payload) <= MAX_REQUEST_BYTES or request.items == 1:
        return [request]
    return [part for half in halve(signal, request) for part in _fit(signal, half)]

"""Filling in the protobuf message for one value, log record, span or metric point."""

from typing import Any

from opentelemetry.proto.trace.v1.trace_pb2 import SPAN_FLAGS_CONTEXT_HAS_IS_REMOTE_MASK, Status
from opentelemetry.proto.trace.v1.trace_pb2 import Span as SpanMessage

from rankscope._base.records import (
    SEVERITY_TEXT,
    Attributes,
    Distribution,
    Log,
    Point,
    Span,
    SpanRef,
)

_SAMPLED = 1


def set_value(target: Any, value: Any) -> None:
    kind = type(value)
    if kind is str:
        target.string_value = value
    elif kind is int:
        target.int_value = value
    elif kind is float:
        target.double_value = value
    elif kind is bool:
        target.bool_value = value
    elif kind is bytes:
        target.bytes_value = value
    elif kind is list:
        target.array_value.SetInParent()
        for item in value:
            set_value(target.array_value.values.add(), item)
    elif kind is dict:
        target.kvlist_value.SetInParent()
        add_attributes(target.kvlist_value.values, value)
    else:
        target.SetInParent()


def add_attributes(target: Any, attributes: Attributes) -> None:
    for key, value in attributes.items():
        set_value(target.add(key=key).value, value)


def set_ids(target: Any, ref: SpanRef) -> None:
    trace_id, span_id, _ = ref
    target.trace_id = trace_id.to_bytes(16, "big")
    target.span_id = span_id.to_bytes(8, "big")


def set_log(record: Any, log: Log) -> None:
    record.time_unix_nano = record.observed_time_unix_nano = log.time_ns
    record.severity_number = log.severity
    record.severity_text = SEVERITY_TEXT[log.severity]
    record.event_name = log.event_name
    record.body.string_value = log.body
    add_attributes(record.attributes, log.attributes)
    if log.span.span_id:
        set_ids(record, log.span)
        record.flags = int(log.span.sampled)


def set_span(message: Any, span: Span) -> None:
    set_ids(message, span.ref)
    if span.parent_id:
        message.parent_span_id = span.parent_id.to_bytes(8, "big")
    message.name = span.name
    message.kind = SpanMessage.SPAN_KIND_INTERNAL
    message.flags = SPAN_FLAGS_CONTEXT_HAS_IS_REMOTE_MASK | _SAMPLED
    message.start_time_unix_nano = span.start_ns
    message.end_time_unix_nano = span.end_ns
    add_attributes(message.attributes, span.attributes)
    for event in span.events:
        entry = message.events.add(time_unix_nano=event.time_ns, name=event.name)
        add_attributes(entry.attributes, event.attributes)
    message.dropped_events_count = span.dropped_events
    for link in span.links:
        set_ids(message.links.add(), link)
    if span.error is not None:
        message.status.code = Status.STATUS_CODE_ERROR
        message.status.message = span.error


def set_point(target: Any, point: Point) -> None:
    """Set everything but the point's time, which comes from its snapshot."""
    add_attributes(target.attributes, point.attributes)
    if point.kind != "gauge":
        target.start_time_unix_nano = point.start_ns
    if isinstance(point.value, Distribution):
        _set_distribution(target, point.value)
    elif isinstance(point.value, int):
        target.as_int = point.value
    else:
        target.as_double = point.value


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
        set_ids(entry, exemplar.span)

"""The OTLP messages in a frame, with their protobuf types."""

from collections.abc import Iterator, Sequence

from opentelemetry.proto.logs.v1.logs_pb2 import LogRecord
from opentelemetry.proto.metrics.v1.metrics_pb2 import ScopeMetrics
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from rankscope._base.records import Attributes
from rankscope._export.journal import reader
from rankscope._export.journal.frames import Frame
from rankscope._export.journal.layout import Category
from rankscope._export.otlp.messages import item_lists, plain_attributes


def resource(category: Category, frame: Frame) -> Attributes:
    """Return the attributes of the process that wrote the frame, or none if it is damaged."""
    for found, _ in item_lists(category.signal, reader.decode(category, frame)):
        return plain_attributes(found.attributes)
    return {}


def logs(category: Category, frame: Frame) -> Iterator[tuple[Attributes, Sequence[LogRecord]]]:
    """Yield each batch of log records, after the attributes of the process that wrote it."""
    for found, records in item_lists("logs", reader.decode(category, frame)):
        yield plain_attributes(found.attributes), records


def metric_scopes(frame: Frame) -> Iterator[ScopeMetrics]:
    for group in reader.decode(Category.METRICS, frame).resource_metrics:
        yield from group.scope_metrics


def spans(frame: Frame) -> Iterator[Span]:
    for _, found in item_lists("traces", reader.decode(Category.SPANS, frame)):
        yield from found

"""Helpers for OTLP's protobuf messages that work for logs, metrics and traces alike."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from opentelemetry.proto.collector.logs.v1 import logs_service_pb2 as logs
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2 as metrics
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as traces

from rankscope._base.records import Attributes, Encoded, Signal


class Schema(NamedTuple):
    """One signal's message classes, its gRPC service, and the names of its messages' fields."""

    request: Any
    response: Any
    service: str
    resources: str
    scopes: str
    items: str
    rejected: str


SCHEMAS: dict[Signal, Schema] = {
    "logs": Schema(
        logs.ExportLogsServiceRequest,
        logs.ExportLogsServiceResponse,
        logs.DESCRIPTOR.services_by_name["LogsService"].full_name,
        "resource_logs",
        "scope_logs",
        "log_records",
        "rejected_log_records",
    ),
    "metrics": Schema(
        metrics.ExportMetricsServiceRequest,
        metrics.ExportMetricsServiceResponse,
        metrics.DESCRIPTOR.services_by_name["MetricsService"].full_name,
        "resource_metrics",
        "scope_metrics",
        "metrics",
        "rejected_data_points",
    ),
    "traces": Schema(
        traces.ExportTraceServiceRequest,
        traces.ExportTraceServiceResponse,
        traces.DESCRIPTOR.services_by_name["TraceService"].full_name,
        "resource_spans",
        "scope_spans",
        "spans",
        "rejected_spans",
    ),
}


def data_points(metric: Any) -> Any:
    return getattr(metric, metric.WhichOneof("data") or "gauge").data_points


def item_lists(signal: Signal, request: Any) -> Iterator[tuple[Any, Any]]:
    """Yield each scope's resource, and its list of log records, spans or metrics."""
    schema = SCHEMAS[signal]
    for group in getattr(request, schema.resources):
        for scope in getattr(group, schema.scopes):
            yield group.resource, getattr(scope, schema.items)


def _leaves(signal: Signal, request: Any) -> list[Any]:
    """Return the lists that hold the countable items: log records, spans or data points."""
    lists = [items for _, items in item_lists(signal, request)]
    if signal == "metrics":
        return [data_points(metric) for items in lists for metric in items]
    return lists


def halve(signal: Signal, whole: Encoded) -> list[Encoded]:
    """Split a request into two, each with half of its items."""
    halves = []
    middle = whole.items // 2
    for start, end in ((0, middle), (middle, whole.items)):
        request = SCHEMAS[signal].request.FromString(whole.payload)
        seen = 0
        for leaf in _leaves(signal, request):
            size = len(leaf)
            del leaf[max(end - seen, 0) :]
            del leaf[: max(start - seen, 0)]
            seen += size
        _prune(signal, request)
        halves.append(Encoded(request.SerializeToString(), end - start))
    return halves


def _prune(signal: Signal, request: Any) -> None:
    """Remove the metrics and resources that have no items left."""

    def keep(items: Any, wanted: Any) -> None:
        for index in reversed(range(len(items))):
            if not wanted(items[index]):
                del items[index]

    schema = SCHEMAS[signal]
    if signal == "metrics":
        for _, items in item_lists(signal, request):
            keep(items, data_points)
    keep(
        getattr(request, schema.resources),
        lambda group: any(getattr(scope, schema.items) for scope in getattr(group, schema.scopes)),
    )


def plain_value(value: Any) -> Any:
    """Convert OTLP's `AnyValue` into a Python value."""
    field = value.WhichOneof("value")
    if field == "array_value":
        return [plain_value(item) for item in value.array_value.values]
    if field == "kvlist_value":
        return plain_attributes(value.kvlist_value.values)
    return getattr(value, field) if field else None


def plain_attributes(pairs: Any) -> Attributes:
    return {pair.key: plain_value(pair.value) for pair in pairs}

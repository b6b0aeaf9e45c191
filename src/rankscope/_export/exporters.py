"""Using any OpenTelemetry exporter as a destination, by converting to the SDK's data classes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.metrics import Exemplar
from opentelemetry.sdk.metrics import export as sdk
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import Event, ReadableSpan
from opentelemetry.sdk.util.instrumentation import InstrumentationScope

from rankscope import __version__
from rankscope._base import names
from rankscope._base.context import span_context
from rankscope._base.job.identity import Identity
from rankscope._base.records import (
    SEVERITY_TEXT,
    Attributes,
    Distribution,
    Log,
    Point,
    Signal,
    Snapshot,
    Span,
    SpanRef,
    each_log,
)
from rankscope._export.queued import Queued
from rankscope._export.sdk_compat import (
    LogRecord,
    ReadableLogRecord,
    SeverityNumber,
    span_attributes,
)

_SCOPE = InstrumentationScope(names.SCOPE, __version__)


def context_of(ref: SpanRef) -> Context:
    if not ref.span_id:
        return Context()
    return trace.set_span_in_context(trace.NonRecordingSpan(span_context(ref)), Context())


def status_of(span: Span) -> trace.Status:
    return (
        trace.Status() if span.error is None else trace.Status(trace.StatusCode.ERROR, span.error)
    )


def log_record(log: Log, extra: Attributes) -> LogRecord:
    return LogRecord(
        timestamp=log.time_ns,
        observed_timestamp=log.time_ns,
        context=context_of(log.span),
        severity_text=SEVERITY_TEXT[log.severity] or None,
        severity_number=SeverityNumber(log.severity),
        body=log.body,
        attributes=extra | log.attributes,
        event_name=log.event_name or None,
    )


def _readable_span(span: Span, resource: Resource) -> ReadableSpan:
    parent = SpanRef(span.ref.trace_id, span.parent_id)
    return ReadableSpan(
        span.name,
        span_context(span.ref),
        span_context(parent) if span.parent_id else None,
        resource,
        span_attributes(span.attributes),
        [Event(each.name, span_attributes(each.attributes), each.time_ns) for each in span.events],
        [trace.Link(span_context(link)) for link in span.links],
        status=status_of(span),
        start_time=span.start_ns,
        end_time=span.end_ns,
        instrumentation_scope=_SCOPE,
    )


def _data_point(point: Point, snapshot: Snapshot) -> Any:
    value, when = point.value, (point.attributes, point.start_ns, snapshot.time_ns)
    if not isinstance(value, Distribution):
        extremes = snapshot.extremes.get(point.series, ())
        return sdk.NumberDataPoint(
            *when, value, [Exemplar({}, kept.value, kept.time_ns) for kept in extremes]
        )
    exemplars = [
        Exemplar({}, kept.value, kept.time_ns, kept.span.span_id, kept.span.trace_id)
        for kept in value.exemplars
    ]
    totals = (value.total, value.sum)
    rest: dict[str, Any] = {"min": value.min, "max": value.max, "exemplars": exemplars}
    if value.bounds is not None:
        return sdk.HistogramDataPoint(*when, *totals, value.positive.counts, value.bounds, **rest)
    sides = sdk.Buckets(*value.positive), sdk.Buckets(*value.negative)
    return sdk.ExponentialHistogramDataPoint(
        *when, *totals, value.scale, value.zeros, *sides, 0, **rest
    )


def _metric(points: Sequence[Point], snapshot: Snapshot) -> sdk.Metric:
    first = points[0]
    data_points = [_data_point(point, snapshot) for point in points]
    temporality = sdk.AggregationTemporality["DELTA" if snapshot.delta else "CUMULATIVE"]
    data: sdk.DataT
    if first.kind == "gauge":
        data = sdk.Gauge(data_points)
    elif first.kind == "counter":
        data = sdk.Sum(data_points, temporality, is_monotonic=True)
    elif cast(Distribution, first.value).bounds is None:
        data = sdk.ExponentialHistogram(data_points, temporality)
    else:
        data = sdk.Histogram(data_points, temporality)
    return sdk.Metric(first.name, "", first.unit, data)


def to_sdk(signal: Signal, batch: Sequence[Any], attributes: Attributes) -> Any:
    """Convert a batch into the argument that an SDK exporter's `export` takes."""
    resource = Resource(attributes)
    if signal == "logs":
        return [ReadableLogRecord(log_record(log, {}), resource, _SCOPE) for log in each_log(batch)]
    if signal == "traces":
        return [_readable_span(span, resource) for span in batch]
    metrics = [_metric(points, snapshot) for snapshot in batch for points in snapshot.by_name()]
    return sdk.MetricsData(
        [sdk.ResourceMetrics(resource, [sdk.ScopeMetrics(_SCOPE, metrics, "")], "")]
    )


class Exporters(Queued):
    def __init__(
        self, name: str, factories: Mapping[Signal, Callable[[], Any]], identity: Identity
    ) -> None:
        self._identity = identity
        self._exporters = {signal: factory() for signal, factory in factories.items()}
        super().__init__(name, self._exporters)

    def deliver(self, signal: Signal, batch: list[Any]) -> None:
        result = self._exporters[signal].export(to_sdk(signal, batch, self._identity.attributes))
        if getattr(result, "name", None) == "FAILURE":
            raise RuntimeError("the exporter reported a failure")

    def end(self, signal: Signal) -> None:
        self._exporters[signal].shutdown()

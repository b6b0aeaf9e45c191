"""Converting our span references into OpenTelemetry's span contexts."""

from opentelemetry import trace

from rankscope._base.records import SpanRef


def span_context(ref: SpanRef) -> trace.SpanContext:
    return trace.SpanContext(ref.trace_id, ref.span_id, False, trace.TraceFlags(ref.sampled))

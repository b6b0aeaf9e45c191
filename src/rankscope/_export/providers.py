"""The `global` destination, which records through the application's OpenTelemetry providers."""

from collections.abc import Callable, Sequence
from typing import Any

from opentelemetry import metrics, trace
from opentelemetry.sdk.trace import Tracer as SdkTracer
from opentelemetry.sdk.trace.id_generator import IdGenerator

from rankscope import __version__
from rankscope._base import names
from rankscope._base.context import span_context
from rankscope._base.errors import Guard
from rankscope._base.job.identity import Identity
from rankscope._base.records import NO_SPAN, Attributes, Point, Signal, Span, SpanRef, each_log
from rankscope._export.exporters import context_of, log_record, status_of
from rankscope._export.queued import Queued
from rankscope._export.sdk_compat import get_logger, span_attributes


class _GivenIds(IdGenerator):
    """Makes the SDK reuse a span's ids, which its children and log records already refer to."""

    ref = NO_SPAN

    def generate_span_id(self) -> int:
        return self.ref.span_id

    def generate_trace_id(self) -> int:
        return self.ref.trace_id


class GlobalProviders(Queued):
    """The providers are looked up at each use, as the application may set them late."""

    wants_values = True

    def __init__(self, identity: Identity) -> None:
        self._identity = identity
        self._ids = _GivenIds()
        self._recorders: dict[str, Callable[[float, Attributes], None]] = {}
        # Metrics need no queue: the meter provider gets every value, and aggregates them itself.
        super().__init__("global", ("logs", "traces"))

    def _place(self) -> Attributes:
        """Return the `job.*` attributes. Each record has them, as we cannot set the resource."""
        found = self._identity.attributes
        return {key: value for key, value in found.items() if key.startswith("job.")}

    def observe_values(self, series: Point, values: Sequence[float]) -> None:
        with Guard("recording through the global meter provider"):
            if series.name not in self._recorders:
                meter = metrics.get_meter(names.SCOPE, __version__)
                instrument = getattr(meter, f"create_{series.kind}")(series.name, series.unit)
                method = {"counter": "add", "gauge": "set", "histogram": "record"}[series.kind]
                self._recorders[series.name] = getattr(instrument, method)
            if series.kind != "histogram":
                values = [sum(values) if series.kind == "counter" else values[-1]]
            record, attributes = self._recorders[series.name], self._place() | series.attributes
            for value in values:
                record(value, attributes)

    def deliver(self, signal: Signal, batch: list[Any]) -> None:
        place = self._place()
        if signal == "logs":
            logger = get_logger(names.SCOPE, __version__)
            for log in each_log(batch):
                logger.emit(log_record(log, place))
            return
        tracer = trace.get_tracer(names.SCOPE, __version__)
        if isinstance(tracer, SdkTracer):
            tracer.id_generator = self._ids  # The application's own tracers are not affected.
        for span in batch:
            self._replay(span, tracer, place)

    def _replay(self, span: Span, tracer: trace.Tracer, place: Attributes) -> None:
        self._ids.ref = span.ref
        copy = tracer.start_span(
            span.name,
            context_of(SpanRef(span.ref.trace_id, span.parent_id)),
            attributes=span_attributes(place | span.attributes),
            links=[trace.Link(span_context(link)) for link in span.links],
            start_time=span.start_ns,
        )
        for event in span.events:
            copy.add_event(event.name, span_attributes(event.attributes), event.time_ns)
        copy.set_status(status_of(span))
        copy.end(span.end_ns)

"""The job's trace and lifecycle events.

Only ended spans can be exported. So a phase is announced by a span of no length, which is the
parent of everything in it. When the phase ends, one more child carries its length and outcome.
"""

import hashlib
import time
from collections import deque
from collections.abc import Callable, Sequence

from rankscope._base.records import ERROR, INFO, NO_SPAN, Attributes, Span, SpanEvent, SpanRef
from rankscope._base.values import Cleaner
from rankscope._model.job_key import JobKey
from rankscope._model.nodes import Placement
from rankscope._telemetry.registry import Registry
from rankscope._telemetry.tracing import MAX_SPAN_EVENTS, MAX_TRACE_SPANS, Tracer

MAX_TRACED_NODES = 1_000
_MAX_TRACED_WORKERS = 2_500
_SPANS_PER_NODE, _SPANS_PER_WORKER = 6, 2


def traces_node(place: Placement) -> bool:
    """Backends limit a trace's size, so in a large job only some nodes get spans."""
    return place.node_rank < MAX_TRACED_NODES


def traces_workers(place: Placement) -> bool:
    return traces_node(place) and place.world_size <= _MAX_TRACED_WORKERS


def span_quota(place: Placement) -> int:
    """How many spans each worker may add to the trace, beside those of the job's lifecycle."""
    left = MAX_TRACE_SPANS - _SPANS_PER_NODE * min(place.nodes, MAX_TRACED_NODES)
    return max(left // place.world_size - _SPANS_PER_WORKER, 0) if traces_workers(place) else 0


class Timeline:
    def __init__(
        self,
        cleaner: Cleaner,
        tracer: Tracer,
        registry: Registry,
        send_event: Callable[[str, int, int, str, Attributes, SpanRef], None],
        send_spans: Callable[[Sequence[Span]], None],
    ) -> None:
        self.cleaner, self._tracer, self._registry = cleaner, tracer, registry
        self._send_event, self._send_spans = send_event, send_spans
        self._sampled = True
        self.key: JobKey | None = None
        self._gauges: dict[tuple[object, ...], float] = {}
        # torch's own events, which wait here for the next span that has a length.
        self.loose_events: deque[SpanEvent] = deque(maxlen=MAX_SPAN_EVENTS)

    def begin(self, key: JobKey) -> None:
        self.key, outer = key, self._tracer.outer
        decided = self._tracer.decide(SpanRef(key.trace_id, 0), outer.sampled if outer else None)
        self._sampled = decided.sampled
        self._tracer.outer = self.ref("job")

    def ref(self, *label: object) -> SpanRef:
        """The id of a shared span. Every node derives the same one, and only one node sends it."""
        if self.key is None:
            return NO_SPAN
        digest = hashlib.blake2b(repr((self.key.job_id, *label)).encode(), digest_size=8).digest()
        return SpanRef(self.key.trace_id, int.from_bytes(digest, "big") or 1, self._sampled)

    def span(
        self,
        name: str,
        parent: SpanRef,
        attributes: Attributes,
        *,
        ref: SpanRef | None = None,
        since_ns: int | None = None,
        until_ns: int | None = None,
        error: str | None = None,
        events: tuple[SpanEvent, ...] = (),
    ) -> SpanRef:
        if self.key is None:
            return NO_SPAN
        clean, end = self.cleaner, until_ns or time.time_ns()
        ref = ref or SpanRef(self.key.trace_id, self._tracer.new_span_id(), self._sampled)
        span = Span(
            name,
            ref,
            parent.span_id,
            min(since_ns or end, end),
            end,
            clean.attributes(attributes),
            events,
            error=error and clean.text(error),
            lifecycle=True,
        )
        if self._sampled:
            self._send_spans([span])
        return ref

    def take_loose_events(self) -> tuple[SpanEvent, ...]:
        return tuple(self.loose_events.popleft() for _ in range(len(self.loose_events)))

    def event(
        self,
        name: str,
        body: str,
        attributes: Attributes,
        span: SpanRef,
        severity: int = INFO,
        time_ns: int | None = None,
    ) -> SpanEvent:
        """Send the log record, and return the span event that goes with it."""
        clean, when = self.cleaner, time_ns or time.time_ns()
        cleaned = clean.attributes(attributes)
        self._send_event(name, when, severity, clean.text(body), cleaned, span)
        return SpanEvent(when, name, cleaned)

    def alarm(
        self, name: str, body: str, attributes: Attributes, parent: SpanRef, severity: int
    ) -> None:
        """Send an event with a span of its own, so that it shows in the trace at once."""
        ref = parent._replace(span_id=self._tracer.new_span_id())
        event = self.event(name, body, attributes, ref, severity)
        self.span(
            name, parent, {}, ref=ref, error=body if severity >= ERROR else None, events=(event,)
        )

    def gauge(self, name: str, value: float, attributes: Attributes, unit: str = "") -> None:
        key = (name, *attributes.values())
        if self._gauges.get(key) != value:
            self._gauges[key] = value
            self._registry.record(name, "gauge", value, attributes, unit)

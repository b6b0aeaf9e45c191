"""Making spans: which trace each belongs to, how large a trace may grow, and when to send."""

import os
import random
import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from opentelemetry import context, trace

from rankscope._base import names
from rankscope._base.context import span_context
from rankscope._base.errors import count_dropped, describe
from rankscope._base.masking.masker import QUICK_S
from rankscope._base.records import NO_SPAN, Attributes, Span, SpanEvent, SpanRef, take
from rankscope._base.system import forks
from rankscope._base.values import MAX_ATTRIBUTES, Cleaner
from rankscope._telemetry.sampling import Sampler

MAX_TRACE_SPANS = 10_000
MAX_SPAN_EVENTS = 128
_MARK_START_AFTER_S = 5
_BATCH_SPANS = 32
_HURRY_AT_SPANS = 2_000
_MAX_BACKLOG = 100_000


class SpanQuota:
    """How many more spans this process may add to one trace."""

    def __init__(self, left: int) -> None:
        self.left = left


class TracePosition(NamedTuple):
    """Where in a trace a new span goes."""

    ref: SpanRef
    parent_id: int
    links: tuple[SpanRef, ...]
    parent: "LiveSpan | None"
    """The parent span, if this process's tracer made it."""
    room: SpanQuota


class LiveSpan(trace.Span):
    """An open span. It is an OpenTelemetry span, so the application's own spans nest under it."""

    def __init__(self, tracer: "Tracer", name: str, attributes: Attributes, start_ns: int) -> None:
        self.tracer = tracer
        self.name = name
        self.attributes = attributes
        self.start_ns, self.opened_at = start_ns, time.monotonic()
        self.ref, self.parent_id, self.links, self.parent, self.room = tracer.place(
            trace.get_current_span()
        )
        self.events: list[SpanEvent] = []
        self.dropped_events = 0
        self.error: str | None = None
        # A span's id goes to whichever comes first: its end, or its start marker (see
        # `Tracer.release`). Popping from this list decides that atomically.
        self.unclaimed = [True]

    def note(self, event: SpanEvent) -> None:
        if len(self.events) < MAX_SPAN_EVENTS:
            self.events.append(event)
        else:
            self.dropped_events += 1

    def fail(self, error: BaseException) -> None:
        self.attributes[names.ERROR_TYPE] = self.tracer.cleaner.name(type(error).__qualname__)
        self.error = self.tracer.cleaner.text(describe(error), 1024)

    def attach(self) -> Callable[[], None]:
        """Make this the current span, until the function returned is called."""
        token = context.attach(trace.set_span_in_context(self))
        return lambda: token.var.reset(token)

    def end(self, end_time: int | None = None) -> None:
        self.tracer.end(self, end_time or time.time_ns())

    def get_span_context(self) -> trace.SpanContext:
        return span_context(self.ref)

    def is_recording(self) -> bool:
        return self in self.tracer.open

    def set_attributes(self, attributes: Mapping[str, Any]) -> None:
        for key, value in self.tracer.cleaner.attributes(attributes).items():
            if key in self.attributes or len(self.attributes) < MAX_ATTRIBUTES:
                self.attributes[key] = value

    def set_attribute(self, key: str, value: Any) -> None:
        self.set_attributes({key: value})

    def add_event(self, name: str, attributes: Any = None, timestamp: int | None = None) -> None:
        clean = self.tracer.cleaner
        when = timestamp or time.time_ns()
        self.note(SpanEvent(when, clean.name(name), clean.attributes(attributes)))

    def add_link(self, context: trace.SpanContext, attributes: Any = None) -> None:
        self.links = (*self.links, SpanRef(context.trace_id, context.span_id))[:MAX_SPAN_EVENTS]

    def update_name(self, name: str) -> None:
        self.name = self.tracer.cleaner.name(name)

    def set_status(
        self, status: trace.Status | trace.StatusCode, description: str | None = None
    ) -> None:
        if isinstance(status, trace.Status):
            description, status = status.description, status.status_code
        failed = status is trace.StatusCode.ERROR
        self.error = self.tracer.cleaner.text(description or "", 1024) if failed else None

    def record_exception(
        self,
        exception: BaseException,
        attributes: Any = None,
        timestamp: int | None = None,
        escaped: bool = False,
    ) -> None:
        facts = {names.EXCEPTION_TYPE: type(exception).__name__, names.EXCEPTION_MESSAGE: exception}
        self.add_event("exception", facts | dict(attributes or {}), timestamp)


class Tracer:
    """Makes spans without the SDK's tracer, which draws ids from the job's own `random` state.

    With `parents_first`, no span is sent before its parent, so a trace stays whole after a kill.
    """

    def __init__(
        self,
        send: Callable[[list[Span]], None],
        hurry: Callable[[], None],
        cleaner: Cleaner,
        outer: SpanRef | None,
        quota: int,
        parents_first: bool,
        sampler: Sampler | None,
    ) -> None:
        self.cleaner = cleaner
        self._sampler = sampler
        self.move_under(outer, quota)
        self.open: dict[LiveSpan, None] = {}
        self._send = send
        self._hurry = hurry
        self._parents_first = parents_first
        self._random_bits = random.Random(os.urandom(16)).getrandbits
        self._ended: deque[Span] = deque()
        self._held: deque[tuple[Span, LiveSpan]] = deque()

    def move_under(self, outer: SpanRef | None, quota: int) -> None:
        """Make `outer` the parent of up to `quota` top-level spans and their children."""
        self.outer, self._outer_room = outer and self.decide(outer, outer.sampled), SpanQuota(quota)

    def new_span_id(self) -> int:
        return self._random_bits(64) or 1

    def decide(self, ref: SpanRef, parent_sampled: bool | None) -> SpanRef:
        """Return `ref`, with the sampler's decision on whether its trace is exported."""
        sampled = self._sampler is None or self._sampler(ref.trace_id, parent_sampled)
        return ref if ref.sampled == sampled else ref._replace(sampled=sampled)

    def place(self, current: trace.Span) -> TracePosition:
        """Place a new span under `current`, or in a new, linked trace if that trace is full."""
        parent, above, room = None, self.outer, self._outer_room
        if type(current) is LiveSpan:
            parent, above, room = current, current.ref, current.room
            # The span came through a fork, so the parent process is the one to send it.
            if current.tracer is not self:
                parent, room = None, SpanQuota(0) if self._parents_first else room
        elif current is not trace.INVALID_SPAN:
            theirs = current.get_span_context()
            if theirs.is_valid and (theirs.trace_flags.sampled or self._sampler):
                ref = SpanRef(theirs.trace_id, theirs.span_id)
                above, room = (
                    self.decide(ref, theirs.trace_flags.sampled),
                    SpanQuota(MAX_TRACE_SPANS),
                )
        if above and room.left > 0:
            room.left -= 1
            ref = SpanRef(above.trace_id, self.new_span_id(), above.sampled)
            return TracePosition(ref, above.span_id, (), parent, room)
        links = tuple(ref for ref in dict.fromkeys((self.outer, above)) if ref) if above else ()
        fresh = SpanRef(self._random_bits(128) or 1, self.new_span_id())
        if self._sampler:
            fresh = self.decide(fresh, above.sampled if above else None)
        return TracePosition(fresh, 0, links, None, SpanQuota(MAX_TRACE_SPANS - 1))

    def start(self, name: str, attributes: Attributes, start_ns: int | None = None) -> LiveSpan:
        span = LiveSpan(self, name, attributes, start_ns or time.time_ns())
        self.open[span] = None
        return span

    def end(self, live: LiveSpan, end_ns: int) -> None:
        if self.open.pop(live, False) is False:
            return
        ref, parent_id = live.ref, live.parent_id
        # The start marker has taken the span's id, so the span becomes the marker's child.
        if not _claim(live):
            ref, parent_id = ref._replace(span_id=self.new_span_id()), ref.span_id
        span = Span(
            live.name,
            ref,
            parent_id,
            live.start_ns,
            max(end_ns, live.start_ns),
            live.attributes,
            live.events,
            live.links,
            live.error,
            live.dropped_events,
        )
        self._queue(span, live.parent)

    def note(self, event: SpanEvent, error: str | None) -> SpanRef:
        """Put an event on the current span or, if none is recording, on a span of its own."""
        current = trace.get_current_span()
        if current is not trace.INVALID_SPAN and current.is_recording():
            if type(current) is LiveSpan:
                current.note(event)
                return current.ref
            self._note_on_theirs(current, event)
            return self.current()
        ref, parent_id, links, parent, _ = self.place(current)
        when = event.time_ns
        self._queue(
            Span(event.name, ref, parent_id, when, when, {}, (event,), links, error), parent
        )
        if (
            len(self._ended) >= _BATCH_SPANS
        ):  # An event may take the time to send a batch. A timed call leaves that to the pipeline.
            self._send(take(self._ended, _BATCH_SPANS))
        return ref

    def _note_on_theirs(self, span: trace.Span, event: SpanEvent) -> None:
        """Add an event to a span that the application made with its own tracer."""
        with forks.importing:
            from rankscope._export.sdk_compat import span_attributes

        name, attributes, masker = event.name, event.attributes, self.cleaner.masker
        if masker.deferring:
            name, attributes = masker.apply_patterns([name, attributes], QUICK_S)
        span.add_event(name, span_attributes(attributes), event.time_ns)

    def current(self) -> SpanRef:
        """Return the span that a log record made now belongs to."""
        found = trace.get_current_span().get_span_context()
        if found.is_valid:
            return SpanRef(found.trace_id, found.span_id, found.trace_flags.sampled)
        return self.outer or NO_SPAN

    def end_all(self) -> None:
        for live in reversed(list(self.open)):
            live.attributes[names.UNFINISHED] = True
            live.end()

    def release(self, everything: bool, pace: Callable[[], None]) -> None:
        """Send the spans that have ended.

        A span with an open ancestor waits a few seconds. If the ancestor is still open then, a
        start marker of zero length is sent in its place, so that the span has a parent.
        """
        everything |= len(self._held) >= _HURRY_AT_SPANS
        cutoff = time.monotonic() - (0 if everything else _MARK_START_AFTER_S)
        for span, parent in take(self._held, len(self._held)):
            ancestors: list[LiveSpan] = []
            ancestor: LiveSpan | None = parent
            while ancestor:
                if ancestor.unclaimed:
                    ancestors.append(ancestor)
                ancestor = ancestor.parent
            if any(live.opened_at > cutoff for live in ancestors):
                self._held.append((span, parent))
                continue
            self._ended.extend(_start_marker(live) for live in ancestors[::-1] if _claim(live))
            self._ended.append(span)
        self._send_ended(pace)

    def _queue(self, span: Span, parent: LiveSpan | None) -> None:
        if not span.ref.sampled:
            return
        backlog = len(self._held) + len(self._ended)
        if backlog >= _MAX_BACKLOG:
            count_dropped("traces", "queue_full")
            return
        if parent and self._parents_first:
            self._held.append((span, parent))
        else:
            self._ended.append(span)
        if backlog >= _HURRY_AT_SPANS:
            self._hurry()

    def _send_ended(self, pace: Callable[[], None]) -> None:
        for _ in range(0, len(self._ended), _BATCH_SPANS):
            if batch := take(self._ended, _BATCH_SPANS):
                self._send(batch)
                pace()


def _claim(live: LiveSpan) -> bool:
    try:
        return live.unclaimed.pop()
    except IndexError:
        return False


def _start_marker(live: LiveSpan) -> Span:
    name, start = f"{live.name} (started)", live.start_ns
    return Span(name, live.ref, live.parent_id, start, start, dict(live.attributes), (), live.links)

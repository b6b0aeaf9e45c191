"""The part of `@prof` that most calls skip: sampling spans, counting failures, and handlers."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from contextvars import ContextVar, Token
from dataclasses import dataclass
from time import perf_counter
from types import TracebackType
from typing import TYPE_CHECKING, Any

from rankscope._base import names
from rankscope._base.errors import Guard, warn_once
from rankscope._base.records import Attributes, Exemplar
from rankscope._base.state import process
from rankscope._instruments import handlers
from rankscope._instruments.meter import FOLD_AT
from rankscope._telemetry import runtime

if TYPE_CHECKING:
    from rankscope._base.values import Cleaner
    from rankscope._telemetry.pipeline import Pipeline
    from rankscope._telemetry.registry import Feed, Registry
    from rankscope._telemetry.tracing import LiveSpan, Tracer

MAX_FUNCTIONS = 5_000
MAX_ERROR_TYPES = 32
FIRST_CALLS = 5
NESTED_SPANS = 100
# A function has a budget of this many spans for failures, and as many for slow calls. It gains one
# of each at every refill.
BURST = 5
REFILL_S = 30.0
SLOW_FACTOR = 3
MIN_SLOW_S = 0.001

_GUARD = Guard("recording a call")


@dataclass(slots=True)
class SpanBudget:
    """How many more of the calls inside a sampled call get a span."""

    spans_left: int


_UNSAMPLED = SpanBudget(0)
span_budget: ContextVar[SpanBudget] = ContextVar("rankscope_span_budget", default=_UNSAMPLED)


def _is_failure(error: BaseException | None) -> bool:
    if isinstance(error, SystemExit):
        return error.code not in (None, 0)
    return error is not None and not isinstance(error, GeneratorExit)


class Site:
    """Everything that is timed under one name. The wrappers read its attributes at every call."""

    __slots__ = ("group", "is_off", "key", "needs_call", "pending", "recorder", "slow", "spans")

    def __init__(self, key: str, group: str | None, spans: bool | None) -> None:
        self.key, self.group, self.spans = key, group, spans
        self.unbind()

    def unbind(self) -> None:
        self.is_off = False
        """Whether telemetry has nowhere to go. `needs_call` then stays True."""
        self.needs_call = True
        """Whether the next call must go through a `Call`, to bind the site or to get a span."""
        self.slow = -1.0
        """A call that takes longer is passed to `after_unusual_call`."""
        self.pending: list[float] = []
        self.recorder: Recorder | None = None

    def bind(self) -> Recorder | None:
        if self.recorder is None and not self.is_off and handlers.handler_for(self.group) is None:
            if pipeline := runtime.current():
                self.recorder = pipeline.attachment(Profiler.of).recorder(self)
                self.pending = self.recorder.feed.pending
                self.recorder.update_site()
            else:
                self.is_off = runtime.settled()
        return self.recorder

    def after_unusual_call(self, elapsed: float) -> None:
        """Handle a successful call without a span that was slow, or that filled `pending`."""
        with _GUARD:
            if recorder := self.recorder:
                recorder.after_success(elapsed)
            else:  # The configuration changed during the call.
                self.pending.clear()
                self.finish(elapsed, None)

    def finish(
        self, elapsed: float, error: BaseException | None, span: LiveSpan | None = None
    ) -> None:
        with _GUARD:
            failure = error if _is_failure(error) else None
            if handler := handlers.handler_for(self.group):
                outcome = "success" if failure is None else "failure"
                handlers.emit(handler, self.group, f"{self.key}.{outcome}", 1)
                handlers.emit(handler, self.group, f"{self.key}.duration.ms", int(elapsed * 1000))
            elif recorder := self.bind():
                recorder.record(elapsed, failure, span)
            if span:
                span.end()


class Recorder:
    """A site's series and span budget in one pipeline."""

    def __init__(self, site: Site, cleaner: Cleaner, registry: Registry, tracer: Tracer) -> None:
        self.site, self._cleaner, self._registry, self._tracer = site, cleaner, registry, tracer
        self.name = cleaner.label(site.key)
        group = cleaner.label(site.group or names.DEFAULT_GROUP)
        self._labels = {names.FUNCTION: self.name, names.GROUP: group}
        self.duration = registry.series(names.PROF_DURATION, "histogram", "s", self._labels)
        self.feed = self._new_feed({names.OUTCOME: "success"})
        self._failures: dict[str, Feed] = {}
        self._sampled = site.spans is None
        self._first_times: list[float] = []
        self._first = FIRST_CALLS
        self._due = False
        self._failure_spans = self._slow_spans = BURST
        self._slow = math.inf
        self._slowest = 0.0

    def _new_feed(self, outcome: Attributes) -> Feed:
        registry = self._registry
        calls = registry.series(names.PROF_CALLS, "counter", "{call}", self._labels | outcome)
        return registry.feed(self.duration, tally=calls)

    def update_site(self) -> None:
        """Tell the wrappers which calls need more than a duration."""
        site = self.site
        if site.recorder is self:
            site.needs_call = bool(site.spans or (self._sampled and (self._first > 0 or self._due)))
            # Once the budget is spent, only a call twice as slow as any before gets a span.
            site.slow = self._slow if self._slow_spans else max(self._slow, 2 * self._slowest)

    def refill(self, typical: float | None) -> None:
        self._due = True
        self._failure_spans = min(self._failure_spans + 1, BURST)
        self._slow_spans = min(self._slow_spans + 1, BURST)
        if typical is not None:
            self._set_typical(typical)
        self.update_site()

    def _set_typical(self, typical: float) -> None:
        if self._sampled:
            self._slow = max(SLOW_FACTOR * typical, MIN_SLOW_S)

    def begin(self, attributes: Any) -> tuple[LiveSpan, SpanBudget] | None:
        """A span for the call that is starting, if it gets one."""
        enclosing = span_budget.get()
        if self.site.spans is False:
            return None
        if self.site.spans:
            reason = "always"
        elif enclosing.spans_left > 0:
            reason = "nested"
            enclosing.spans_left -= 1
        elif self._first > 0 or self._due:
            reason = "first" if self._first > 0 else "periodic"
        else:
            return None
        self._first, self._due = max(self._first - 1, 0), False
        self.update_site()
        span = self._start_span(reason, None, attributes)
        if reason == "nested":
            enclosing.spans_left = min(enclosing.spans_left, span.room.left)
            return span, enclosing
        return span, SpanBudget(min(NESTED_SPANS, span.room.left))

    def _start_span(self, reason: str, elapsed: float | None, attributes: Any = None) -> LiveSpan:
        own = self._cleaner.attributes(attributes) | self._labels
        own[names.SAMPLED_AS] = reason
        start_ns = None if elapsed is None else time.time_ns() - int(elapsed * 1e9)
        return self._tracer.start(self.name, own, start_ns)

    def record(self, elapsed: float, failure: BaseException | None, span: LiveSpan | None) -> None:
        feed = self.feed if failure is None else self._failure_feed(failure)
        feed.pending.append(elapsed)
        if len(feed.pending) >= FOLD_AT:
            self._registry.fold(feed)
        if len(self._first_times) < FIRST_CALLS:
            self._first_times.append(elapsed)
            self._set_typical(sorted(self._first_times)[(len(self._first_times) - 1) // 2])
            self.update_site()
        if span is None and failure is not None and self._sampled and self._failure_spans:
            self._failure_spans -= 1
            span = self._start_span("failure", elapsed)
        if span is None:
            self._sample_if_slow(elapsed)
        else:
            self._end_span(span, elapsed, failure)

    def after_success(self, elapsed: float) -> None:
        if len(self.feed.pending) >= FOLD_AT:
            self._registry.fold(self.feed)
        self._sample_if_slow(elapsed)

    def _sample_if_slow(self, elapsed: float) -> None:
        if self._sampled and elapsed > self.site.slow >= 0:
            self._slow_spans = max(self._slow_spans - 1, 0)
            self._slowest = max(self._slowest, elapsed)
            self.update_site()
            self._end_span(self._start_span("slow", elapsed), elapsed, None)

    def _end_span(self, span: LiveSpan, elapsed: float, failure: BaseException | None) -> None:
        if failure is not None:
            span.fail(failure)
        span.end()
        if span.ref.sampled:
            self.duration.add_exemplar(Exemplar(time.time_ns(), elapsed, span.ref))

    def _failure_feed(self, failure: BaseException) -> Feed:
        kind = type(failure).__qualname__
        if kind not in self._failures:
            if len(self._failures) >= MAX_ERROR_TYPES:
                kind = "_OTHER"
            if kind not in self._failures:
                label = self._cleaner.label(kind)
                feed = self._new_feed({names.OUTCOME: "failure", names.ERROR_TYPE: label})
                self._failures.setdefault(kind, feed)
        return self._failures[kind]


class Profiler:
    """One pipeline's recorders."""

    @staticmethod
    def of(pipeline: Pipeline) -> Profiler:
        parts = (pipeline.cleaner, pipeline.registry, pipeline.tracer)
        profiler = Profiler(lambda site: Recorder(site, *parts))
        pipeline.before_collect.append(profiler._refill)
        return profiler

    def __init__(self, make_recorder: Callable[[Site], Recorder]) -> None:
        self._make_recorder = make_recorder
        self._recorders: dict[Site, Recorder] = {}
        self._refilled = time.monotonic()

    def recorder(self, site: Site) -> Recorder:
        return self._recorders.get(site) or self._recorders.setdefault(
            site, self._make_recorder(site)
        )

    def calls(self) -> int:
        """How many calls have ended."""
        recorders = list(self._recorders.values())
        return sum(
            recorder.duration.lifetime_count + len(recorder.feed.pending) for recorder in recorders
        )

    def seconds(self) -> dict[str, float]:
        """The time spent in each function."""
        return {
            recorder.name: recorder.duration.lifetime_sum + sum(recorder.feed.pending)
            for recorder in list(self._recorders.values())
        }

    def _refill(self, pace: Callable[[], None]) -> None:
        from rankscope._base.histogram import quantile

        # A process with many functions samples each less often.
        if time.monotonic() - self._refilled < max(REFILL_S, len(self._recorders)):
            return
        self._refilled = time.monotonic()
        for recorder in list(self._recorders.values()):
            reading = recorder.duration.last_distribution()
            recorder.refill(quantile(reading, 0.5) if reading else None)
            pace()


class Call:
    """One call that may get a span. A generator's call is resumed and suspended many times."""

    __slots__ = ("_detach", "_elapsed", "_sampled", "_site", "_started", "_token")

    def __init__(self, site: Site, attributes: Any = None) -> None:
        self._site = site
        self._elapsed = 0.0
        self._sampled: tuple[LiveSpan, SpanBudget] | None = None
        self._token: Token[SpanBudget] | None = None
        if site.needs_call or span_budget.get().spans_left:
            with _GUARD:
                if recorder := site.bind():
                    self._sampled = recorder.begin(attributes)

    def resume(self) -> None:
        if self._sampled:
            self._detach = self._sampled[0].attach()
            self._token = span_budget.set(self._sampled[1])
        self._started = perf_counter()

    def suspend(self) -> None:
        self._elapsed += perf_counter() - self._started
        if self._token:
            token, self._token = self._token, None
            try:
                span_budget.reset(token)
                self._detach()
            except ValueError:
                pass  # An abandoned coroutine is closed from another context.

    def finish(self, error: BaseException | None) -> None:
        self._site.finish(self._elapsed, error, self._sampled[0] if self._sampled else None)

    def __enter__(self) -> None:
        self.resume()

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.suspend()
        self.finish(error)


_sites: dict[tuple[str, str | None, bool | None], Site] = {}


def site_for(key: str, group: str | None, spans: bool | None) -> Site:
    """Sites are shared, so a closure decorated a million times has one budget and one series."""
    identity = (key, group, spans)
    if identity not in _sites and len(_sites) >= MAX_FUNCTIONS:
        warn_once(
            f"more than {MAX_FUNCTIONS:,} names are being timed, such as {key!r}; "
            f"the rest share the name {names.SERIES_OVERFLOW!r}",
            key="functions",
        )
        identity = (names.SERIES_OVERFLOW, names.DEFAULT_GROUP, spans)
    return _sites.get(identity) or _sites.setdefault(identity, Site(*identity))


def _unbind_all() -> None:
    for site in list(_sites.values()):
        site.unbind()


process.on_change.append(_unbind_all)

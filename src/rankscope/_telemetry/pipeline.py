"""The pipeline, which connects one process's instruments to its destinations.

Instruments put metric values into its `registry`, make spans with its `tracer`, and pass log
records to `send_log`. A background thread regularly collects the metrics and ended spans, and sends
them on. A flush makes that thread collect at once, and then waits for each destination.
"""

import os
import time
from collections import Counter, deque
from collections.abc import Callable
from typing import Any, TypeVar

from opentelemetry import context

from rankscope._base import names
from rankscope._base.console import say
from rankscope._base.errors import Guard, on_own_thread, take_dropped
from rankscope._base.job import identity
from rankscope._base.masking.masker import QUICK_S, Masker
from rankscope._base.records import (
    ERROR,
    Attributes,
    Log,
    Signal,
    SpanEvent,
    SpanRef,
)
from rankscope._base.settings import Settings
from rankscope._base.state import process
from rankscope._base.system.threads import (
    Completion,
    Condition,
    Deadline,
    Pacer,
    Wakeup,
    start_thread,
)
from rankscope._base.text import plural
from rankscope._base.values import Cleaner, label_name
from rankscope._export.destination import Destination
from rankscope._telemetry.registry import Registry
from rankscope._telemetry.router import Router
from rankscope._telemetry.sampling import sampler_for
from rankscope._telemetry.tracing import MAX_TRACE_SPANS, Tracer

T = TypeVar("T")

# The background thread wakes this often, so that the journal's metrics are under a second old.
TICK_S = 0.8
_TICKS_PER_VALUES = 2  # Writing single values at every tick would cost a short step too much.
_LAST_COLLECTION_S = 0.1
INVALID_VALUE = "invalid_value"
_NOUNS = {"logs": "log record", "metrics": "metric point", "traces": "span"}


class Pipeline:
    current_context = staticmethod(context.get_current)
    """OpenTelemetry's current context, which is empty outside any span."""

    def __init__(self, settings: Settings, only: Destination | None = None) -> None:
        """If `only` is given, it takes the place of all destinations."""
        self.settings = settings
        self.masker = Masker(settings.secret_patterns, settings.mask_secrets)
        self.cleaner = Cleaner(self.masker)
        self.identity = identity.Identity({})
        self.describe_process(identity.detect_resource(settings.service_name))

        router = self._router = Router(settings, self.identity, self.masker, only)
        self.send_log, self.send_logs = router.send_log, router.send_logs
        self.send_spans, self.congested = router.send_spans, router.congested
        self.registry = Registry(settings)
        self.registry.observers += [d.observe_values for d in router.defaults if d.wants_values]
        self.tracer = self._make_tracer()

        self.before_collect: list[Callable[[Callable[[], None]], None]] = []
        """Called with a `Pacer` on the background thread, before each collection of metrics."""
        self.before_flush: list[Callable[[], None]] = []
        """Called before a flush. These may call CUDA, so our threads and signals skip them."""
        self._attachments: dict[object, Any] = {}

        self._dropped: Counter[tuple[Signal, str]] = Counter()
        self._lost = self._lost_at_last_flush = 0
        self._requests: deque[Completion] = deque()
        self._last_request: Condition = lambda: True
        self._wakeup = Wakeup()
        self._pace = Pacer()
        self._closed, self._ticks = False, 0
        self._next_export = time.monotonic() + settings.export_interval
        start_thread("pipeline", self._run)

    # The process's place in the job

    def describe_process(self, attributes: Attributes) -> None:
        """Add attributes to the process's OpenTelemetry resource."""
        cleaned = self.cleaner.attributes(attributes)
        if self.masker.deferring:
            cleaned = self.masker.apply_patterns(cleaned, QUICK_S)
        self.identity.update({label_name(key): value for key, value in cleaned.items()})

    def find_place(self) -> None:
        """Update the resource and the parent span, after the process has learned its rank."""
        place = identity.place_in_job()
        place.pop(names.SERVICE_NAME, None)
        stated = os.environ.get("OTEL_RESOURCE_ATTRIBUTES", "")
        self.describe_process({k: v for k, v in place.items() if f"{k}=" not in stated})
        self.tracer.move_under(identity.outer_span(), self._span_quota())
        self.registry.changed = True

    def _span_quota(self) -> int:
        """Return this process's share of the spans that the job's trace may have."""
        if assigned := identity.assignment():
            return assigned.span_quota if identity.process_kind() == "worker" else 0
        return MAX_TRACE_SPANS // max(int(self.identity.attributes.get(names.WORLD_SIZE, 1)), 1)

    def _make_tracer(self) -> Tracer:
        return Tracer(
            self.send_spans,
            self._hurry,
            self.cleaner,
            identity.outer_span(),
            self._span_quota(),
            identity.assignment() is not None,
            sampler_for(self.settings),
        )

    # What the instruments call

    def attachment(self, make: Callable[["Pipeline"], T]) -> T:
        """Return `make(self)`, built only once. Instruments keep per-pipeline state this way."""
        if make not in self._attachments:
            self._attachments.setdefault(make, make(self))
        made: T = self._attachments[make]
        return made

    def send_event(
        self,
        name: str,
        time_ns: int,
        severity: int,
        body: str,
        attributes: Attributes,
        span: SpanRef | None = None,
        destination: str | None = None,
    ) -> None:
        """Send an event, already cleaned and masked, as a log record and as a span event.

        If `span` is given, only the log record is sent, and it refers to that span.
        """
        attributes[names.EVENT_NAME] = name
        if span is None:
            error = body if severity >= ERROR else None
            span = self.tracer.note(SpanEvent(time_ns, name, attributes), error)
        self.send_log(Log(time_ns, severity, body, attributes, name, span), destination)

    # The background thread

    def _hurry(self) -> None:
        self._pace.hurried = True
        self._wakeup.set()

    def _run(self) -> None:
        while not self._closed:
            self._wakeup.wait(min(TICK_S, self._next_export - time.monotonic()))
            requests = [self._requests.popleft() for _ in range(len(self._requests))]
            if requests or not self._closed:
                with Guard("collecting metrics"):
                    self._collect(forced=bool(requests))
            self._pace.hurried = bool(self._requests)
            for request in requests:
                request.done = True

    def _collect(self, forced: bool) -> None:
        """Send ended spans and a snapshot of the metrics. `forced` makes it a full export."""
        exporting = forced or time.monotonic() >= self._next_export
        if exporting:
            self._next_export = time.monotonic() + self.settings.export_interval
        with Guard("sending spans"):
            self.tracer.release(forced, self._pace)
        for prepare in self.before_collect:
            with Guard("reading a metric"):
                prepare(self._pace)
        self.registry.fold_all(self._pace)
        self._ticks += 1
        is_due = forced or self._ticks % _TICKS_PER_VALUES == 0
        is_due |= bool(self.registry.values and self.registry.values.has_frame)
        for values in self.registry.take_values(self._pace) if is_due else ():
            for target in self._router.defaults:
                target.send_values(values)
            self._pace()
        self._count_drops()
        receivers = [
            target for target in self._router.defaults if exporting or target.wants_interim_metrics
        ]
        if receivers and (exporting or self.registry.changed):
            snapshot = self.registry.snapshot(self._pace, exporting)
            for target in receivers if snapshot.points else ():
                with Guard("sending metrics"):
                    target.send_metrics(snapshot, not exporting, self._pace)
        for target in self._router.defaults:
            with Guard("maintaining a destination"):
                target.tick()

    def _count_drops(self) -> None:
        for signal, reason, count in take_dropped():
            self._dropped[signal, reason] += count
            self._lost += reason != INVALID_VALUE
            labels = {names.SIGNAL: signal, names.REASON: reason}
            self.registry.record(names.DROPPED, "counter", count, labels, "{item}")

    # Flushing and ending

    def deadline(self, timeout: float | None) -> Deadline:
        """Make a deadline. A given timeout is fixed, and the default extends while data moves."""
        if timeout is not None:
            return Deadline(timeout)
        return Deadline(
            self.settings.shutdown_timeout,
            lambda: (
                sum(target.progress for target in self._router.stages())
                + sum(source.progress for source in list(process.sources))
            ),
        )

    def flush(self, deadline: Deadline, on_signal: bool = False) -> bool:
        """Return True if all was delivered in time, and nothing was lost since the last flush."""
        for prepare in () if on_signal or on_own_thread() else self.before_flush:
            with Guard("reading a metric"):
                prepare()
        collected = self._last_request = Completion()
        self._requests.append(collected)
        self._hurry()
        drained = deadline.wait(collected, *(source.drain() for source in list(process.sources)))
        drained &= deadline.wait(*(stage.drain() for stage in self._router.masking_queues))
        targets = self._router.opened()
        drained &= deadline.wait(*(target.drain() for target in targets))
        self._count_drops()
        intact = self._lost == self._lost_at_last_flush
        self._lost_at_last_flush = self._lost
        return drained and intact and not any(target.stuck() for target in targets)

    def send_now(self) -> None:
        """Tell the destinations to deliver what they hold, without waiting for them."""
        for target in self._router.defaults:
            target.drain()

    def wind_down(self, deadline: Deadline, on_signal: bool = False) -> bool:
        """Flush as the process ends: read tailed files to their ends, and close open spans."""
        for source in list(process.sources):
            source.finish()
        self.tracer.end_all()
        delivered = self.flush(deadline, on_signal)
        # Even if the network has used up the deadline, the journal should get the last totals.
        Deadline(_LAST_COLLECTION_S).wait(self._last_request)
        return delivered

    def account(self) -> None:
        """Give up on what is still undelivered, and say in one line what did not arrive."""
        targets = self._router.stages()
        for target in targets:
            target.abandon()
        self._count_drops()
        losses = [
            f"{plural(count, _NOUNS[signal])} ({reason})"
            for (signal, reason), count in self._dropped.items()
        ]
        self._dropped.clear()
        parts = [f"dropped {', '.join(losses)}"] if losses else []
        parts += [note for target in targets if (note := target.leftovers())]
        parts += [] if self._last_request() else ["the last metrics were not collected in time"]
        if parts:
            say("; ".join(parts))

    def close(self) -> None:
        self.account()
        self._closed = True
        self._wakeup.set()
        for target in self._router.stages():
            target.close()

    def release_after_fork(self) -> None:
        self.tracer.open.clear()
        for target in self._router.opened():
            target.release_after_fork()

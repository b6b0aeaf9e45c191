"""A short way into the journal for an event that keeps coming with only its numbers changed.

It writes the bytes that the usual way would. Cleaning and encoding are done once for each shape.
"""

from collections import Counter, deque
from collections.abc import Callable
from typing import Any

from rankscope._base import names
from rankscope._base.records import ERROR, Attributes, take
from rankscope._base.state import process
from rankscope._base.values import INT64
from rankscope._export.journal.destination import Journal
from rankscope._export.journal.layout import Category
from rankscope._export.otlp.preserialized import Preserialized, double, fixed64, varint
from rankscope._telemetry.pipeline import Pipeline
from rankscope._telemetry.tracing import Parentage

# Preserializing costs about as much as it saves on this many events.
MAKE_AFTER = 16
_MAX_SHAPES = 1_024
_MAX_METADATA = 64
_MAX_TEXT = 128
_SPANS_AT_ONCE = 64
_EVENTS = Category.EVENTS

Shape = tuple[object, ...]
Describe = Callable[[str, str, Attributes], tuple[str, int, Attributes]]
"""From an event's name, source and metadata: its clean name, severity and attributes."""


class RecurringEvents:
    def __init__(self, pipeline: Pipeline, journal: Journal, describe: Describe) -> None:
        self._tracer, self._masker = pipeline.tracer, pipeline.masker
        self._identity, self._journal, self._describe = pipeline.identity, journal, describe
        self._spans: deque[bytes] = deque()
        self._start_over()
        pipeline.before_collect.append(self._write_spans)

    def _start_over(self) -> None:
        self._resource, self._secrets = self._identity.attributes, process.secrets
        self._patterns = self._masker.patterns
        self._maker = self._journal.preserializer()
        self._preserialized: dict[Shape, Preserialized] = {}
        self._seen: Counter[Shape] = Counter()

    def write(self, name: Any, source: Any, time_ns: int, metadata: Any) -> bool:
        """False if the event has to go the usual way."""
        if not (type(name) is str and isinstance(source, str) and type(metadata) is dict):
            return False
        if not (parentage := self._tracer.parentage()):
            return False
        metadata = metadata.copy()  # Another thread may be changing it.
        parts, numbers = [name, source, parentage, *metadata], []
        for value in metadata.values():
            kind = type(value)
            if kind is float:
                numbers.append(double(value))
                value = float
            elif kind is int:
                if value >= INT64:
                    return False
                if value >= 0:
                    numbers.append(digits := varint(value))
                    value = len(digits) + 1  # Stands for its width, and never equals True.
            elif kind is str:
                if len(value) > _MAX_TEXT:
                    return False
            elif kind is not bool and value is not None:
                return False
            parts.append(value)
        if (
            self._resource is not self._identity.attributes
            or self._secrets is not process.secrets
            or self._patterns is not self._masker.patterns
        ):
            self._start_over()
        if not (formats := self._preserialized.get(shape := tuple(parts))):
            self._note(shape, name, source, metadata, parentage)
            return False
        trace_id, span_id = self._tracer.new_ids(parentage[0])
        when, (log, span) = fixed64(time_ns), formats
        self._journal.append(_EVENTS, log % (when, *numbers, trace_id, span_id, when), 1, None)
        self._spans.append(span % (trace_id, span_id, when, when, when, *numbers))
        if len(self._spans) >= _SPANS_AT_ONCE:
            self._write_spans()
        return True

    def _note(
        self, shape: Shape, name: str, source: str, metadata: Attributes, parentage: Parentage
    ) -> None:
        if len(metadata) > _MAX_METADATA:
            return
        if len(self._seen) >= _MAX_SHAPES:
            self._preserialized, self._seen = {}, Counter()
        self._seen[shape] += 1
        if self._seen[shape] != MAKE_AFTER:
            return
        # Taken first, so that one made just as a secret is learned is dropped with the rest.
        by_shape, maker = self._preserialized, self._maker
        name, severity, attributes = self._describe(name, source, metadata)
        is_routine = severity < ERROR and not name.startswith(names.LIFECYCLE_PREFIX)
        # The holes follow the metadata only if no key was changed or moved.
        in_order = [*attributes] == [*metadata, names.EVENT_SOURCE, names.EVENT_NAME]
        if is_routine and in_order and not self._masker.deferring:
            by_shape[shape] = maker.make(name, severity, attributes, *parentage)

    def _write_spans(self, pace: object = None) -> None:
        if spans := take(self._spans, len(self._spans)):
            request = self._maker.spans_request(spans)
            self._journal.append(Category.SPANS, request, len(spans), None)

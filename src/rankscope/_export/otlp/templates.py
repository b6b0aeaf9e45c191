"""Messages that are filled in once and then only updated, since a job's events repeat.

A template is taken out of its table while in use, so no other thread or signal handler finds it.
"""

from collections.abc import Hashable
from typing import Any

from opentelemetry.proto.trace.v1.trace_pb2 import Span as SpanMessage

from rankscope._base.records import Attributes, Log, Span
from rankscope._export.otlp.fields import set_ids, set_log, set_span, set_value
from rankscope._export.otlp.messages import SCHEMAS

_MAX_TEMPLATES = 64
# protobuf frees nothing that a message has held until the whole message goes.
_MAX_HELD_BYTES = 2**16
_BYTES_PER_USE = 64


class _Template:
    __slots__ = ("_slots", "_values", "held_bytes", "message", "part")

    def __init__(self, message: Any, part: Any, attributes: Attributes) -> None:
        """`part` is the record or span event inside `message` that holds `attributes`."""
        self.message, self.part = message, part
        self.held_bytes = message.ByteSize()
        self._slots = list(enumerate(pair.value for pair in part.attributes))
        self._values = [*attributes.values()]

    def update(self, attributes: Attributes) -> None:
        """Take on the values of attributes that have the same keys, in the same order."""
        before = self._values
        values = self._values = [*attributes.values()]
        self.held_bytes += _BYTES_PER_USE
        for index, slot in self._slots:
            value = values[index]
            if value is before[index]:
                continue
            kind = type(value)
            if kind is float:
                slot.double_value = value
            elif kind is int:
                slot.int_value = value
            elif kind is not str or value != before[index]:
                slot.Clear()
                set_value(slot, value)
                self.held_bytes += _BYTES_PER_USE + slot.ByteSize()


class Templates:
    def __init__(self, blank_logs_request: bytes) -> None:
        self._blank = blank_logs_request
        self._idle: dict[Hashable, _Template] = {}

    def log_request(self, log: Log) -> bytes:
        """A serialized request that holds this one record."""
        shape, template = self._for_log(log)
        payload: bytes = template.message.SerializeToString()
        self._put_back(shape, template)
        return payload

    def add_log(self, records: Any, log: Log) -> None:
        shape, template = self._for_log(log)
        records.append(template.part)
        self._put_back(shape, template)

    def _for_log(self, log: Log) -> tuple[Hashable, _Template]:
        time_ns, severity, body, attributes, name, span = log
        shape = (severity, name, body == name, not span.span_id, span.sampled, *attributes)
        template = self._idle.pop(shape, None)
        if template is None:
            request = SCHEMAS["logs"].request.FromString(self._blank)
            record = request.resource_logs[0].scope_logs[0].log_records.add()
            set_log(record, log)
            return shape, _Template(request, record, attributes)
        template.update(attributes)
        record = template.part
        record.time_unix_nano = record.observed_time_unix_nano = time_ns
        if span.span_id:
            set_ids(record, span)
        if body != name:
            record.body.string_value = body
            template.held_bytes += len(body)
        return shape, template

    def add_span(self, spans: Any, span: Span) -> None:
        """Only a span that does nothing but carry one event has a template."""
        name, ref, parent_id, start_ns, end_ns, attributes, events, links, error, dropped, _ = span
        if attributes or dropped or error is not None or len(events) != 1:
            set_span(spans.add(), span)
            return
        time_ns, event_name, attributes = events[0]
        shape = (name, event_name, links, not parent_id, *attributes)
        template = self._idle.pop(shape, None)
        if template is None:
            set_span(message := SpanMessage(), span)
            template = _Template(message, message.events[0], attributes)
        else:
            template.update(attributes)
            message = template.message
            set_ids(message, ref)
            if parent_id:
                message.parent_span_id = parent_id.to_bytes(8, "big")
            message.start_time_unix_nano = start_ns
            message.end_time_unix_nano = end_ns
            template.part.time_unix_nano = time_ns
        spans.append(message)
        self._put_back(shape, template)

    def _put_back(self, shape: Hashable, template: _Template) -> None:
        if len(self._idle) >= _MAX_TEMPLATES:
            self._idle.clear()
        if template.held_bytes < _MAX_HELD_BYTES:
            self._idle[shape] = template

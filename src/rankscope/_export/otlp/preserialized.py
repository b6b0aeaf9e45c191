"""An event and its span, serialized once with holes for the time, the ids and the numbers.

protobuf writes each message twice, with other numbers of the same widths. The holes are where the
two differ, and filling them in costs a fraction of what serializing does.
"""

import re
import struct
from collections.abc import Sequence
from typing import NamedTuple

from opentelemetry.proto.trace.v1.trace_pb2 import ResourceSpans, ScopeSpans, TracesData

from rankscope._base.job.identity import Identity
from rankscope._base.records import Attributes, Log, Span, SpanEvent, SpanRef
from rankscope._export.otlp.encoding import Encoder
from rankscope._export.otlp.fields import set_span

# What goes into a hole: a time, a float, or an integer that is not negative.
fixed64 = struct.Struct("<Q").pack
double = struct.Struct("<d").pack


def varint(number: int) -> bytes:
    digits = []
    while number > 127:
        digits.append(number & 127 | 128)
        number >>= 7
    digits.append(number)
    return bytes(digits)


class Preserialized(NamedTuple):
    """Formats for `%`. Their holes are in the order of OTLP's field numbers."""

    log: bytes
    """A whole request: time, numbers, trace id, span id, time."""
    span: bytes
    """One of a scope's spans: trace id, span id, three times, numbers."""


def _filler(value: object, byte: int) -> object:
    """For a number, one as wide on the wire whose bytes all carry `byte`."""
    if type(value) is float:
        return struct.unpack("<d", bytes([byte]) * 8)[0]
    if type(value) is int and value >= 0:
        return sum(byte << 7 * place for place in range(len(varint(value))))
    return value


def _with_holes(one: bytes, other: bytes) -> bytes:
    differs = bytes(a != b for a, b in zip(one, other, strict=True))
    edges = [0, *(edge for hole in re.finditer(b"\x01+", differs) for edge in hole.span()), None]
    kept = (one[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True))
    return b"%b".join(part.replace(b"%", b"%%") for part in kept)


def _field(number: int, content: bytes) -> bytes:
    return varint(number << 3 | 2) + varint(len(content)) + content


class Preserializer:
    """For one resource."""

    def __init__(self, resource: Attributes) -> None:
        self._encoder = Encoder(Identity(resource))
        (sample,) = self._encoder.encode("traces", [Span("", SpanRef(1, 1), 0, 0, 0, {})])
        group = TracesData.FromString(sample.payload).resource_spans[0]
        self._resource: bytes = ResourceSpans(resource=group.resource).SerializeToString()
        self._scope: bytes = ScopeSpans(scope=group.scope_spans[0].scope).SerializeToString()

    def make(
        self,
        name: str,
        severity: int,
        attributes: Attributes,
        parent_id: int,
        links: Sequence[SpanRef],
    ) -> Preserialized:
        logs, spans = [], []
        for byte in (1, 2):
            when, trace_id = (int.from_bytes(bytes([byte]) * size, "big") for size in (8, 16))
            ref = SpanRef(trace_id, when)
            filled = {key: _filler(value, byte) for key, value in attributes.items()}
            logs.append(self._encoder.encode_log(Log(when, severity, name, filled, name, ref)))
            events, scope = [SpanEvent(when, name, filled)], ScopeSpans()
            set_span(scope.spans.add(), Span(name, ref, parent_id, when, when, {}, events, links))
            spans.append(scope.SerializeToString())
        return Preserialized(_with_holes(*logs), _with_holes(*spans))

    def spans_request(self, spans: Sequence[bytes]) -> bytes:
        """The request that holds these filled-in spans. Parsing them would undo the saving."""
        scope = _field(ResourceSpans.SCOPE_SPANS_FIELD_NUMBER, b"".join([self._scope, *spans]))
        return _field(TracesData.RESOURCE_SPANS_FIELD_NUMBER, self._resource + scope)

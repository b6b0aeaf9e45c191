"""The `console` destination, which prints one readable line for each item."""

import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any

from rankscope._base import console, names
from rankscope._base.histogram import quantile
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
    each_log,
)
from rankscope._base.text import printable, seconds
from rankscope._export.queued import Queued

# These attributes are shown elsewhere on the line, or are the same on every line.
_HIDDEN_ATTRIBUTES = (names.EVENT_NAME, names.EVENT_SOURCE, names.FILE_PATH, names.SAMPLED_AS)


def _number(value: float, unit: str = "") -> str:
    if unit == "s":
        return seconds(value).replace(" ", "")
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def _pairs(attributes: Attributes) -> str:
    def show(value: Any) -> str:
        if isinstance(value, str):
            return value if value and " " not in value else f'"{value}"'
        return _number(value)

    return "".join(
        f" {key}={show(value)}"
        for key, value in attributes.items()
        if key not in _HIDDEN_ATTRIBUTES and (key, value) != (names.GROUP, names.DEFAULT_GROUP)
    )


def _describe_log(log: Log) -> str:
    level = f"{SEVERITY_TEXT[log.severity]} " if log.severity else ""
    if not log.event_name:
        return f"log    {level}{log.body}{_pairs(log.attributes)}"
    body = "" if log.body == log.event_name else f": {log.body}"
    return f"event  {level}{log.event_name}{body}{_pairs(log.attributes)}"


def _describe_span(span: Span) -> str:
    outcome = "" if span.error is None else f" FAILED {span.error}"
    took = _number((span.end_ns - span.start_ns) / 1e9, "s")
    own = {key: value for key, value in span.attributes.items() if key != names.FUNCTION}
    return f"span   {span.name} {took}{outcome}{_pairs(own)} trace={span.ref.trace_id >> 96:08x}"


def _describe_point(point: Point) -> str:
    value = point.value
    if isinstance(value, Distribution):
        shown = {"p50": quantile(value, 0.5), "p99": quantile(value, 0.99), "max": value.max}
        figures = (f"{label}={_number(figure, point.unit)}" for label, figure in shown.items())
        return f"metric {point.name} n={value.total} {' '.join(figures)}{_pairs(point.attributes)}"
    return f"metric {point.name} = {_number(value)}{_pairs(point.attributes)}"


class Console(Queued):
    def __init__(self, identity: Identity, signals: Sequence[Signal], stream: str) -> None:
        self._stream = stream
        self._identity = identity
        self._shown: dict[tuple[str, int], Point] = {}
        super().__init__("console", signals)

    def deliver(self, signal: Signal, batch: list[Any]) -> None:
        rank = self._identity.attributes.get(names.RANK)
        who = "" if rank is None else f"rank {rank} "
        for time_ns, text in self._describe(signal, batch):
            clock = time.strftime("%H:%M:%S", time.localtime(time_ns // 10**9))
            # Each line is one write, so that the lines of ranks that share a pipe do not mix.
            console.write(
                getattr(sys, self._stream),
                f"{clock}.{time_ns // 10**6 % 1000:03} {who}{printable(text)}\n",
            )

    def _describe(self, signal: Signal, batch: list[Any]) -> Iterator[tuple[int, str]]:
        if signal == "logs":
            yield from ((log.time_ns, _describe_log(log)) for log in each_log(batch))
        elif signal == "traces":
            for span in batch:
                # A span that only carries an event is left out, since the event has its own line.
                if not (span.events and span.start_ns == span.end_ns):
                    yield span.end_ns, _describe_span(span)
        else:
            yield from self._changes(batch[0])

    def _changes(self, snapshot: Snapshot) -> Iterator[tuple[int, str]]:
        for point in snapshot.points:
            series = (point.name, id(point.attributes))
            if self._shown.get(series) is not point:
                self._shown[series] = point
                yield snapshot.time_ns, _describe_point(point)

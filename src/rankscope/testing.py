"""Telemetry as plain data, for tests of code that uses rankscope."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from rankscope._base import records
from rankscope._export.destination import Destination
from rankscope._telemetry import runtime as _runtime

__all__ = ["Captured", "Log", "Metric", "Span", "capture"]


@dataclass(frozen=True)
class Log:
    """An event or a tailed line. `severity` is a word such as `"ERROR"`, or empty."""

    body: str
    severity: str
    event_name: str
    attributes: dict[str, Any]
    time_ns: int
    trace_id: int
    span_id: int


@dataclass(frozen=True)
class Span:
    """`events` holds the names of its events. `error` is None unless it failed."""

    name: str
    attributes: dict[str, Any]
    events: list[str]
    error: str | None
    start_ns: int
    end_ns: int
    trace_id: int
    span_id: int
    parent_id: int


@dataclass(frozen=True)
class Metric:
    """One series. For a histogram, `value` is the sum and `count` the number of values."""

    name: str
    kind: str
    unit: str
    attributes: dict[str, Any]
    value: float
    count: int | None


class _Memory(Destination):
    def __init__(self) -> None:
        self.logs: list[records.Log | records.Lines] = []
        self.spans: list[records.Span] = []
        self.points: Sequence[records.Point] = ()

    def send_log(self, item: records.Log | records.Lines) -> None:
        self.logs.append(item)

    def send_spans(self, spans: Sequence[records.Span]) -> None:
        self.spans.extend(spans)

    def send_metrics(
        self, snapshot: records.Snapshot, interim: bool, pace: Callable[[], None]
    ) -> None:
        self.points = snapshot.points


class Captured:
    """What has been recorded so far. It can be read inside the `with` block and after it."""

    def __init__(self) -> None:
        self._memory = _Memory()
        self._flush: Callable[[], object] = bool

    def _read(self) -> _Memory:
        self._flush()
        return self._memory

    @property
    def logs(self) -> list[Log]:
        return [
            Log(
                log.body,
                records.SEVERITY_TEXT[log.severity],
                log.event_name,
                log.attributes,
                log.time_ns,
                *log.span[:2],
            )
            for log in records.each_log(list(self._read().logs))
        ]

    @property
    def events(self) -> list[Log]:
        return [log for log in self.logs if log.event_name]

    @property
    def spans(self) -> list[Span]:
        return [
            Span(
                span.name,
                span.attributes,
                [event.name for event in span.events],
                span.error,
                span.start_ns,
                span.end_ns,
                *span.ref[:2],
                span.parent_id,
            )
            for span in list(self._read().spans)
        ]

    @property
    def metrics(self) -> list[Metric]:
        return [
            Metric(name, kind, unit, attributes, value.sum, value.total)
            if isinstance(value, records.Distribution)
            else Metric(name, kind, unit, attributes, value, None)
            for name, kind, unit, attributes, _, value in self._read().points
        ]

    def metric(self, name: str, attributes: Mapping[str, object] | None = None) -> Metric:
        """The one series that has this name and at least these attributes.

        Raises:
            LookupError: if there is none, or more than one.
        """
        metrics, wanted = self.metrics, (attributes or {}).items()
        found = [m for m in metrics if m.name == name and wanted <= m.attributes.items()]
        if len(found) != 1:
            seen = "".join(f"\n  {m.name} {m.attributes}" for m in found or metrics)
            raise LookupError(f"{len(found)} series match {name!r} {dict(wanted)}; seen:{seen}")
        return found[0]


@contextmanager
def capture() -> Iterator[Captured]:
    """Collect all telemetry in memory, starting from zero, and send none of it anywhere else."""
    captured = Captured()
    with _runtime.diverted(captured._memory) as pipeline:
        captured._flush = lambda: pipeline.flush(pipeline.deadline(30))
        try:
            yield captured
        finally:
            captured._flush = bool

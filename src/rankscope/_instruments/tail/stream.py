"""Turning one stream of bytes into log records."""

import time

from rankscope._base.records import Attributes, Lines, Log, SpanRef
from rankscope._instruments.tail.grouping import Grouper
from rankscope._instruments.tail.json_lines import parse_record
from rankscope._instruments.tail.lines import LineSplitter, decode_block
from rankscope._instruments.tail.masking import StreamMasker
from rankscope._telemetry import runtime

# How long an unfinished line waits for its end, and how often a progress bar is reported.
QUIET_S = 5.0
_TRACEBACK_QUIET_S = 0.5


class LineStream:
    def __init__(self, attributes: Attributes, span: SpanRef | None = None) -> None:
        self._attributes = attributes
        self._span = span
        self._splitter = LineSplitter()
        self._masker = StreamMasker()
        self._grouper = Grouper()
        self._unflushed_since = self.last_read = 0.0
        self._clock_ns = 0

    def before_masking(self) -> None:
        """A subclass can learn new secrets here, before lines are masked."""

    def select(self, severities: list[int], bodies: list[str]) -> tuple[list[int], list[str]]:
        """Choose which of the complete records to export. A subclass can leave some out."""
        return severities, bodies

    @property
    def is_holding(self) -> bool:
        return bool(self._unflushed_since) or self._grouper.is_holding

    def feed(self, data: bytes, time_ns: int) -> None:
        head, start, end = self._splitter.feed(data)
        self.last_read = time.monotonic()
        if not self._splitter.has_unflushed:
            self._unflushed_since = 0.0
        elif end or not (self._unflushed_since and self._splitter.is_bar):
            self._unflushed_since = self.last_read
        self._take(head, time_ns, data[start:end], len(data) - start)

    def _take(self, head: list[str], time_ns: int, block: bytes = b"", back: int = 0) -> None:
        """`block` holds more whole lines, and starts `back` bytes before the stream's end."""
        if lines := head + decode_block(block):
            self._export(lines, time_ns)

    def _flush_line(self, final: bool) -> None:
        self._unflushed_since = 0.0
        self._take(self._splitter.flush(final), time.time_ns())

    def _flush_line_if_quiet(self) -> None:
        if self._unflushed_since and time.monotonic() - self._unflushed_since > QUIET_S:
            self._flush_line(final=False)

    def flush_traceback(self, now: bool) -> None:
        is_due = now or time.monotonic() - self.last_read > _TRACEBACK_QUIET_S
        if self._grouper.is_holding and is_due:
            self._send(*self._grouper.flush(), self._clock_ns)

    def flush_if_quiet(self) -> None:
        self._flush_line_if_quiet()
        self.flush_traceback(now=False)

    def end(self) -> None:
        self._flush_line(final=True)
        self.flush_traceback(now=True)

    def _export(self, lines: list[str], time_ns: int) -> None:
        if pipeline := runtime.current():
            self.before_masking()
            self._send(*self._grouper.feed(self._masker.mask(lines, pipeline.masker)), time_ns)

    def _send(self, severities: list[int], bodies: list[str], time_ns: int) -> None:
        # Each record has a time of its own. Loki would reorder, or merge, lines that shared one.
        start = max(time_ns, self._clock_ns)
        self._clock_ns = start + len(bodies) + 1
        if not (bodies and (pipeline := runtime.current())):
            return
        severities, bodies = self.select(severities, bodies)
        attributes = pipeline.cleaner.attributes(self._attributes)
        span = self._span or pipeline.tracer.current()
        done = 0
        for at in [at for at, body in enumerate(bodies) if body.startswith("{")] + [len(bodies)]:
            parsed = at < len(bodies) and parse_record(bodies[at])
            if done < at and (parsed or at == len(bodies)):
                times = range(start + done, start + at)
                pipeline.send_log(
                    Lines(times, severities[done:at], bodies[done:at], attributes, span)
                )
            if parsed:
                fields = attributes | pipeline.cleaner.attributes(parsed[1]) | attributes
                pipeline.send_log(Log(start + at, parsed[0], bodies[at], fields, "", span))
                done = at + 1

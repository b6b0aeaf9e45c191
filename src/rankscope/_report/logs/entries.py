"""From a frame of log records to the entries that a filter lets through."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from opentelemetry.proto.logs.v1.logs_pb2 import LogRecord

from rankscope._base import names
from rankscope._base.records import DEBUG, INFO, Attributes
from rankscope._export.journal.frames import Frame
from rankscope._export.journal.layout import Category
from rankscope._export.otlp.messages import plain_attributes, plain_value
from rankscope._report.reading import decoding

# Attributes with these prefixes say where a record came from, and are not shown.
_CONTEXT = ("job.", "log.", "code.", "event.", "exception.", "logger.", "host.", "process.")
_SPECIAL = re.compile(r"[\\.^$*+?{}\[\]|()]")


class LogEntry(NamedTuple):
    time_ns: int
    """An integer, since lines that were read together are only a nanosecond apart."""
    attempt: int | None
    rank: int | None
    host: str
    severity: int
    text: str
    """It may have several lines. An event's values stand before its name."""

    @property
    def time(self) -> float:
        return self.time_ns / 1e9


class LogFilter(NamedTuple):
    ranks: Sequence[range] | None = None
    attempt: int | None = None
    level: int | None = None
    pattern: re.Pattern[str] | None = None

    @property
    def needle(self) -> bytes:
        """The bytes that a frame of lines must contain to match. Others need not be decoded."""
        plain = self.pattern.pattern if self.pattern else ""
        return b"" if _SPECIAL.search(plain) else plain.encode(errors="surrogateescape")

    def admits(self, attempt: int | None, rank: int | None) -> bool:
        if self.attempt is not None and attempt != self.attempt:
            return False
        return self.ranks is None or (rank is not None and any(rank in r for r in self.ranks))


def _value(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    is_word = isinstance(value, str) and re.fullmatch(r"\S+", value)
    return str(value) if is_word else json.dumps(value, ensure_ascii=False, default=repr)


def _text(name: str, body: str, facts: Attributes) -> str:
    if name.startswith(names.LIFECYCLE_PREFIX):  # The body of our own events says it all.
        return body
    values = [f"{k}={_value(v)}" for k, v in facts.items() if not k.startswith(_CONTEXT)]
    text = f"{{{' '.join(values)}}} {body}" if values else body
    trace = str(facts.get(names.STACKTRACE) or "").rstrip()
    return f"{text}\n{trace}" if trace and trace not in body else text


def _number(value: object) -> int | None:
    """A user's event may put a value of any type under the key of the rank or attempt."""
    return value if type(value) is int else None


class LogDecoder:
    """Decodes the frames of one stream of one writer, in the order written."""

    def __init__(self, category: Category, wanted: LogFilter, first_attempt: int = 0) -> None:
        self._category, self._wanted, self._first_attempt = category, wanted, first_attempt
        self._needle = wanted.needle if category is Category.LINES else b""
        self._last_finding = ""

    def _in_job(self, attempt: int | None) -> int | None:
        return None if attempt is None else attempt + self._first_attempt

    def may_match(self, frame: Frame) -> bool:
        return self._needle in frame.payload

    def entries(self, frame: Frame) -> Iterator[LogEntry]:
        for resource, messages in decoding.logs(self._category, frame):
            decode = self._lines if self._category is Category.LINES else self._records
            yield from decode(resource, messages)

    def _lines(self, resource: Attributes, messages: Sequence[LogRecord]) -> Iterator[LogEntry]:
        """The fast path for printed lines. Those in one frame have the same attributes."""
        if not messages:
            return
        facts, wanted = resource | plain_attributes(messages[0].attributes), self._wanted
        attempt, rank = self._in_job(facts.get(names.ATTEMPT)), facts.get(names.RANK)
        if not wanted.admits(attempt, rank):
            return
        host, level = facts.get(names.HOST, ""), wanted.level or 0
        search = wanted.pattern.search if wanted.pattern else None
        for message in messages:
            text = message.body.string_value
            if (not search or search(text)) and (message.severity_number or INFO) >= level:
                yield LogEntry(
                    message.time_unix_nano, attempt, rank, host, message.severity_number, text
                )

    def _records(self, resource: Attributes, messages: Sequence[LogRecord]) -> Iterator[LogEntry]:
        wanted, is_agent = self._wanted, resource.get(names.PROCESS_KIND) == "agent"
        for message in messages:
            name, severity = message.event_name, int(message.severity_number)
            body = str(plain_value(message.body) or "")
            if name in (names.EVIDENCE, names.WORKER_STACKS) or self._repeats(name, body):
                continue
            if is_agent and name and not name.startswith(names.LIFECYCLE_PREFIX):
                # torch's events about the agent repeat ours, so most are shown as debug.
                severity = severity if severity > INFO and body != name else DEBUG
                if severity == DEBUG and wanted.level is None:
                    continue
            if (severity or INFO) < (wanted.level or 0):
                continue
            facts = plain_attributes(message.attributes)
            attempt, rank = (
                _number(facts.get(key, resource.get(key))) for key in (names.ATTEMPT, names.RANK)
            )
            if not wanted.admits(attempt := self._in_job(attempt), rank):
                continue
            text = _text(name, body, facts)
            if not wanted.pattern or wanted.pattern.search(text):
                host = resource.get(names.HOST, "")
                yield LogEntry(message.time_unix_nano, attempt, rank, host, severity, text)

    def _repeats(self, name: str, body: str) -> bool:
        """A hang or a straggler has two events with the same text. Only the first is shown."""
        if not name.startswith((names.FINDING, names.HANG, names.STRAGGLER)):
            return False
        before, self._last_finding = self._last_finding, body
        return body == before

"""From a frame of log records to the entries that a filter lets through."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from rankscope._base import names
from rankscope._base.records import DEBUG, INFO, Attributes
from rankscope._export.journal import reader
from rankscope._export.journal.frames import Frame
from rankscope._export.journal.layout import Category
from rankscope._export.otlp.messages import item_lists, plain_attributes, plain_value

# Where a record came from, as against what it says.
_CONTEXT = ("job.", "log.", "code.", "event.", "exception.", "logger.", "host.", "process.")
_SPECIAL = re.compile(r"[\\.^$*+?{}\[\]|()]")


class Entry(NamedTuple):
    time_ns: int
    """Lines that were read together are a nanosecond apart, which a float would not hold."""
    attempt: int | None
    rank: int | None
    host: str
    severity: int
    text: str
    """It may have several lines. An event's values stand before its name."""

    @property
    def time(self) -> float:
        return self.time_ns / 1e9


class Filter(NamedTuple):
    ranks: Sequence[range] | None = None
    attempt: int | None = None
    level: int | None = None
    pattern: re.Pattern[str] | None = None

    @property
    def needle(self) -> bytes:
        """Bytes that a frame of plain lines must hold, for one of them to match."""
        plain = self.pattern.pattern if self.pattern else ""
        return b"" if _SPECIAL.search(plain) else plain.encode(errors="surrogateescape")

    def admits(self, attempt: int | None, rank: int | None) -> bool:
        if self.attempt is not None and attempt != self.attempt:
            return False
        return self.ranks is None or (rank is not None and any(rank in r for r in self.ranks))


def _value(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    is_word = isinstance(value, str) and re.fullmatch(r"\S+", value)
    return str(value) if is_word else json.dumps(value, ensure_ascii=False, default=repr)


def _text(name: str, body: str, facts: Attributes) -> str:
    if name.startswith(names.LIFECYCLE_PREFIX):  # Ours say all in words.
        return body
    values = [f"{k}={_value(v)}" for k, v in facts.items() if not k.startswith(_CONTEXT)]
    text = f"{{{' '.join(values)}}} {body}" if values else body
    trace = str(facts.get(names.STACKTRACE) or "").rstrip()
    return f"{text}\n{trace}" if trace and trace not in body else text


def _number(value: Any) -> int | None:
    """A user's event may give any value under one of our keys."""
    return value if type(value) is int else None


class Decoder:
    """For one stream of one writer."""

    def __init__(self, category: Category, wanted: Filter) -> None:
        self._category, self._wanted = category, wanted
        self._needle = wanted.needle if category is Category.LINES else b""
        self._last_finding = ""

    def may_match(self, frame: Frame) -> bool:
        return self._needle in frame.payload

    def entries(self, frame: Frame) -> Iterator[Entry]:
        for resource, messages in item_lists("logs", reader.decode(self._category, frame)):
            own = plain_attributes(resource.attributes)
            plain = self._category is Category.LINES
            yield from self._lines(own, messages) if plain else self._records(own, messages)

    def _lines(self, resource: Attributes, messages: Any) -> Iterator[Entry]:
        """They come by the million. Those of one frame are from one file, and share attributes."""
        if not messages:
            return
        facts, wanted = resource | plain_attributes(messages[0].attributes), self._wanted
        attempt, rank = facts.get(names.ATTEMPT), facts.get(names.RANK)
        if not wanted.admits(attempt, rank):
            return
        host, level = facts.get(names.HOST, ""), wanted.level or 0
        search = wanted.pattern.search if wanted.pattern else None
        for message in messages:
            text = message.body.string_value
            if (not search or search(text)) and (message.severity_number or INFO) >= level:
                yield Entry(
                    message.time_unix_nano, attempt, rank, host, message.severity_number, text
                )

    def _records(self, resource: Attributes, messages: Any) -> Iterator[Entry]:
        wanted, is_agent = self._wanted, resource.get(names.PROCESS_KIND) == "agent"
        for message in messages:
            name, severity = message.event_name, message.severity_number
            body = str(plain_value(message.body) or "")
            if name == names.EVIDENCE or self._repeats(name, body):
                continue
            if is_agent and name and not name.startswith(names.LIFECYCLE_PREFIX):
                # torch's own account of the agent's work, which ours gives in fewer words.
                severity = severity if severity > INFO and body != name else DEBUG
                if severity == DEBUG and wanted.level is None:
                    continue
            if (severity or INFO) < (wanted.level or 0):
                continue
            facts = plain_attributes(message.attributes)
            attempt, rank = (
                _number(facts.get(key, resource.get(key))) for key in (names.ATTEMPT, names.RANK)
            )
            if not wanted.admits(attempt, rank):
                continue
            text = _text(name, body, facts)
            if not wanted.pattern or wanted.pattern.search(text):
                host = resource.get(names.HOST, "")
                yield Entry(message.time_unix_nano, attempt, rank, host, severity, text)

    def _repeats(self, name: str, body: str) -> bool:
        """A hang or a straggler is told as a finding, and by an older event in the same words."""
        if not name.startswith((names.FINDING, names.HANG, names.STRAGGLER)):
            return False
        before, self._last_finding = self._last_finding, body
        return body == before

"""Grouping lines into log records. A traceback becomes one record, and a line's level is read."""

import re

from rankscope._base.masking.scanning import without_numbers
from rankscope._base.records import DEBUG, ERROR, FATAL, INFO, WARN
from rankscope._base.values import MAX_TEXT, shorten

# What torch puts before a rank's lines, as in `[rank1]: `.
_PREFIX = r"(?:\[[A-Za-z_]+\d+\]:)"
_TRACEBACK = re.compile(
    rf"({_PREFIX}+ ?)?(?: +\+ Exception Group )?Traceback \(most recent call last\):\s*$"
)
_CRASH = "Fatal Python error: "
_CRASH_BODY = (
    "Thread 0x",
    "Current thread ",
    "Stack (most",
    "Extension modules:",
    "Python runtime",
)
_CHAIN = ("During handling of the above exception", "The above exception was the direct cause")
_MAX_BLOCK_LINES = 2_000

LEVELS = {
    **dict.fromkeys(("DEBUG", "TRACE", "D", "V"), DEBUG),
    **dict.fromkeys(("INFO", "I"), INFO),
    **dict.fromkeys(("WARNING", "WARN", "Warning", "W"), WARN),
    **dict.fromkeys(("ERROR", "E"), ERROR),
    **dict.fromkeys(("CRITICAL", "FATAL", "F", "C"), FATAL),
}
_WORDS = ("INFO", "WARNING", "WARN", "ERROR", "DEBUG", "TRACE", "CRITICAL", "FATAL")
_JOINED = r"[\w=/.]"
# Each alternative puts its lookbehind after the word, so that `re` can scan for first letters.
_WORD = re.compile(
    "|".join([*(f"{word}(?<!{_JOINED}{word})(?!{_JOINED})" for word in _WORDS), "Warning(?=: )"])
)
_WORD_WITHIN = 160
_TIME = re.compile(r"\d\d:\d\d")
_SMALL_WORDS = frozenset(
    ["no", "not", "a", "an", "the", "any", "zero", "without", "on", "to", "is"]
)
# glog's `E1225 10:00:00`, which torch's C++ code writes as `[E1225 10:00:00`.
_GLOG = re.compile(rf"{_PREFIX}* ?\[?([DVIWEFC])\d{{3,8}} \d\d:\d\d:\d\d")


def severity_of(line: str) -> int:
    if match := _GLOG.match(line):
        return LEVELS[match[1]]
    match = _WORD.search(line, 0, _WORD_WITHIN)
    return LEVELS[match[0]] if match and not _is_prose(line, *match.span()) else 0


def _is_prose(line: str, start: int, end: int) -> bool:
    """Whether the word is part of a sentence, as in `no ERROR found`.

    A real level follows a time, a name or punctuation, or has punctuation after it.
    """
    if start < 2 or line[start - 1] != " " or not line[start - 2].isalpha():
        return False
    if line[end : end + 2].lstrip().startswith((":", "|", "]", "[", "-")):
        return False
    *earlier, word = line[: start - 1].split()
    follows_time = bool(earlier) and _TIME.search(earlier[-1]) is not None
    return word.isalpha() and (word.lower() in _SMALL_WORDS or not (follows_time or word.isupper()))


class Grouper:
    def __init__(self) -> None:
        self._block: list[str] = []
        self._prefix = ""
        self._is_crash = False
        self._seen_exception = False
        self._expects_traceback = False
        self._blanks = 0
        self._severities: list[int] = []
        self._bodies: list[str] = []

    @property
    def is_holding(self) -> bool:
        return bool(self._block)

    def feed(self, lines: list[str]) -> tuple[list[int], list[str]]:
        """The severities and bodies of the records that are now complete."""
        text = "\n".join(lines)
        if self._block or "Traceback (" in text or _CRASH in text:
            for line in lines:
                self._add(line)
            return self._take()
        # Lines that differ only in their numbers have the same level, so it is searched for once.
        forms = without_numbers(text) if lines else []
        severities = {form: severity_of(form.decode()) for form in set(forms)}
        return list(map(severities.__getitem__, forms)), lines

    def flush(self) -> tuple[list[int], list[str]]:
        self._close()
        return self._take()

    def _take(self) -> tuple[list[int], list[str]]:
        taken = self._severities, self._bodies
        self._severities, self._bodies = [], []
        return taken

    def _add(self, line: str) -> None:
        if self._block and len(self._block) < _MAX_BLOCK_LINES and self._continues(line):
            self._block.append(line)
            return
        self._close()
        start = _TRACEBACK.match(line)
        if start or line.startswith(_CRASH):
            self._block, self._is_crash = [line], start is None
            self._prefix = (start[1] or "") if start else ""
            self._seen_exception = self._expects_traceback = False
        else:
            self._severities.append(severity_of(line))
            self._bodies.append(line)

    def _continues(self, line: str) -> bool:
        if not line.strip() or line.strip() == self._prefix.strip():
            self._blanks += 1
            return self._blanks <= 2
        if not line.startswith(self._prefix):
            return False
        text = line[len(self._prefix) :]
        if self._is_crash:
            belongs = text.startswith(("  ", *_CRASH_BODY))
        elif text.startswith(_CHAIN):
            belongs = self._expects_traceback = True
        elif self._expects_traceback:
            # A cause that was never raised is printed with no frames of its own.
            belongs, self._expects_traceback = True, False
            self._seen_exception = not _TRACEBACK.match(line)
        elif text.startswith(" "):
            belongs = not self._blanks
            # An exception group ends with indented lines.
            self._seen_exception |= text.lstrip().startswith(("|", "+-"))
        else:
            # torch prefixes only a traceback's lines, so a further one continues the message.
            runs_on = bool(self._prefix) and not _TRACEBACK.match(line) and not severity_of(line)
            belongs = not self._seen_exception or runs_on
            self._seen_exception = True
        if belongs:
            self._blanks = 0
        return belongs

    def _close(self) -> None:
        if not self._block:
            return
        end = len(self._block) - min(self._blanks, 2)
        self._severities += [FATAL if self._is_crash else ERROR] + [0] * len(self._block[end:])
        self._bodies += [shorten("\n".join(self._block[:end]), MAX_TEXT), *self._block[end:]]
        self._block, self._blanks = [], 0

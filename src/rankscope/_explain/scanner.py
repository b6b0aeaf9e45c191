"""Picking out the few lines of a large log that are worth reading.

Nearly all lines repeat earlier ones but for their numbers. So each block is reduced to its distinct
*shapes*, which are lines without digits, and only those are searched for keywords.
"""

import codecs
import io
import math
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from itertools import compress, count, islice
from typing import NamedTuple

from ahocorasick_rs import BytesAhoCorasick, Implementation

BLOCK_BYTES = 2**20
MAX_LINE_BYTES = 2**14
_DIGITS = b"0123456789"
_MAX_SHAPE_BYTES = 2**25
# A traceback's other lines have no keyword, so this many are read after each of its frames.
_AFTER_FRAME = 24
# What came just before a keyword shows whether the job was training, and who was speaking.
# Once `_MAX_BEFORE` lines of a file have been read for that, fewer are read each time.
_BEFORE_KEYWORD, _FEWER_BEFORE, _MAX_BEFORE = 200, 10, 50_000
_FRAME_WORDS = (b'File "', b"Traceback")
# Any other shape is read this often. A warning that comes in every step says nothing new.
_MAX_REPEATS = 20_000


class Line(NamedTuple):
    number: int
    text: str
    has_keyword: bool


def _cut(line: bytes) -> bytes:
    """Keep both ends of a long line, as an error may follow a progress bar that had no newline."""
    if len(line) <= MAX_LINE_BYTES:
        return line
    # Cutting between words leaves no part of a secret, which masking would not recognize.
    half = MAX_LINE_BYTES // 2
    return line[:half].rpartition(b" ")[0] + b" ...\r" + line[-half:].partition(b" ")[2]


def _line(number: int, line: bytes, has_keyword: bool = False) -> Line:
    return Line(number, _cut(line).decode(errors="replace"), has_keyword)


def _blocks(file: io.BufferedReader) -> Iterator[bytes]:
    """Whole lines, without the last newline."""
    rest = file.read(len(codecs.BOM_UTF8)).removeprefix(codecs.BOM_UTF8)
    while data := file.read1(BLOCK_BYTES):
        whole, newline, rest = (rest + data).rpartition(b"\n")
        if newline:
            yield whole
        rest = _cut(rest)
    if rest:
        yield rest


class Scanner:
    def __init__(self, keywords: Iterable[str], ends: int, reads_all: bool = False) -> None:
        """The first and last `ends` lines of a file are always read."""
        words = {word.encode().translate(None, _DIGITS) for word in keywords} | {*_FRAME_WORDS}
        self._keywords = BytesAhoCorasick(list(words), implementation=Implementation.DFA)
        self._ends, self._reads_all = ends, reads_all
        self._repeats: Counter[bytes] = Counter()
        self._repeats_bytes = 0
        self._read_until, self._read_before = 0.0, 0
        self._skipped: deque[tuple[int, bytes]] = deque(maxlen=ends)

    def _wanted(self, shapes: set[bytes]) -> set[bytes]:
        if self._repeats_bytes > _MAX_SHAPE_BYTES:
            self._repeats, self._repeats_bytes = Counter(), 0
        text = b"\n".join([b"", *shapes, b""])
        found = {
            text[text.rfind(b"\n", 0, start) + 1 : text.find(b"\n", end)]
            for _, start, end in self._keywords.find_matches_as_indexes(text)
        }
        self._repeats_bytes += sum(len(s) + 100 for s in found if s not in self._repeats)
        return {shape for shape in found if self._repeats[shape] <= _MAX_REPEATS}

    def lines(self, file: io.BufferedReader, on_block: Callable[[], object]) -> Iterator[Line]:
        first, self._read_until = 1, math.inf if self._reads_all else self._ends
        self._read_before = 0
        self._skipped.clear()
        for block in _blocks(file):
            shapes = block.translate(None, _DIGITS).split(b"\n")
            if (wanted := self._wanted(set(shapes))) or first <= self._read_until:
                yield from self._select(block.split(b"\n"), shapes, wanted, first)
            else:
                last = block.rsplit(b"\n", self._ends)[-self._ends :]
                self._skipped.extend(enumerate(last, first + len(shapes) - len(last)))
            first += len(shapes)
            on_block()
        yield from self.last_skipped(self._ends)

    def _select(
        self, lines: list[bytes], shapes: list[bytes], wanted: set[bytes], first: int
    ) -> Iterator[Line]:
        done = 0
        for index in compress(count(), map(wanted.__contains__, shapes)):
            shape = shapes[index]
            is_frame = any(word in shape for word in _FRAME_WORDS)
            self._repeats[shape] += not is_frame
            if self._repeats[shape] > _MAX_REPEATS:
                continue
            yield from self._ordinary(lines[done:index], first + done)
            most = _BEFORE_KEYWORD if self._read_before < _MAX_BEFORE else _FEWER_BEFORE
            before = min(most * (self._repeats[shape] < 100), len(self._skipped))
            self._read_before += before
            yield from self.last_skipped(before)
            yield _line(first + index, lines[index], has_keyword=True)
            done = index + 1
            self._read_until = max(self._read_until, first + index + _AFTER_FRAME * is_frame)
        yield from self._ordinary(lines[done:], first + done)

    def _ordinary(self, lines: list[bytes], first: int) -> Iterator[Line]:
        read = int(min(max(self._read_until - first + 1, 0), len(lines)))
        for number, line in enumerate(lines[:read], first):
            yield _line(number, line)
        kept = max(read, len(lines) - self._ends)
        self._skipped.extend(enumerate(lines[kept:], first + kept))

    def last_skipped(self, most: int) -> Iterator[Line]:
        """The latest lines that were passed over. Earlier ones are dropped, to keep the order."""
        latest = list(islice(reversed(self._skipped), most))
        self._skipped.clear()
        return (_line(number, line) for number, line in reversed(latest))

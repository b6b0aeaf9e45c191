"""Splitting bytes into whole lines. The result does not depend on how the bytes were chunked."""

import codecs

MAX_LINE_BYTES = 65_536
CUT_MARK = " [... line cut at 64 KiB]"


class Unfinished(str):
    """The start of a line whose end is long in coming. The rest will come as the next line."""


def _last_state(line: bytes) -> bytes:
    """What a progress bar shows after its last carriage return."""
    return line.rstrip(b"\r").rpartition(b"\r")[2]


def _text(data: bytes) -> str:
    return data.decode("utf-8", "replace").replace("\0", "\ufffd").replace("\ufeff", "")


def decode_line(line: bytes) -> str:
    line = _last_state(line)
    if len(line) > MAX_LINE_BYTES:
        return _text(_whole_characters(line[:MAX_LINE_BYTES])) + CUT_MARK
    return _text(line)


def decode_block(block: bytes) -> list[str]:
    """The lines of a block that is empty or ends in a line feed."""
    if b"\r" in block or len(block) > MAX_LINE_BYTES:
        return [decode_line(line) for line in block.split(b"\n")[:-1]]
    return _text(block).split("\n")[:-1]


def _whole_characters(data: bytes) -> bytes:
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    decoder.decode(data[-3:])
    return data[: len(data) - len(decoder.getstate()[0])]


class LineSplitter:
    """Holds the unfinished last line, of which it keeps no more than will be shown."""

    def __init__(self) -> None:
        self._pending = b""
        self._shown = b""
        self._is_bar = False
        self._was_flushed = False

    @property
    def has_unflushed(self) -> bool:
        """Whether there is unfinished text that `flush` has not returned yet."""
        return _last_state(self._pending) not in (b"", self._shown)

    @property
    def is_bar(self) -> bool:
        return self._is_bar

    def feed(self, data: bytes) -> tuple[list[str], int, int]:
        """The line that `data` completes, if any, and the bounds of its further whole lines."""
        first, last = data.find(b"\n") + 1, data.rfind(b"\n") + 1
        head: list[str] = []
        if first:
            self._hold(data[: first - 1])
            if self.has_unflushed or not (self._was_flushed or self._shown):
                head = [decode_line(self._pending)]
            self._pending = self._shown = b""
            self._is_bar = self._was_flushed = False
        self._hold(data[last:])
        return head, first, last

    def _hold(self, data: bytes) -> None:
        text = self._pending + data
        self._is_bar |= b"\r" in data
        ending = b"\r" if text.endswith(b"\r") else b""
        self._pending = _last_state(text)[: MAX_LINE_BYTES + 1] + ending

    def flush(self, final: bool) -> list[str]:
        """Return the unfinished line. A progress bar or an overlong line also stays pending."""
        if not self.has_unflushed:
            return []
        state = _last_state(self._pending)
        line = state if final or len(state) > MAX_LINE_BYTES else _whole_characters(state)
        if self._is_bar or len(state) > MAX_LINE_BYTES:
            self._shown = state
        elif line:
            self._pending, self._was_flushed = state[len(line) :], True
            return [decode_line(line) if final else Unfinished(decode_line(line))]
        return [decode_line(line)] if line else []

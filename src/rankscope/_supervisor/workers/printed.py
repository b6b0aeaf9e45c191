"""What a worker has printed lately, as evidence of how it ended."""

import re
import signal
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Sequence
from itertools import islice

from rankscope._base.interpreter import stacks
from rankscope._base.masking.masker import Masker
from rankscope._base.records import Attributes, SpanRef
from rankscope._base.values import shorten
from rankscope._diagnosis import signatures
from rankscope._instruments.tail.lines import decode_block
from rankscope._instruments.tail.masking import StreamMasker
from rankscope._model.parts.errors import EarlierError, Error

_LAST_LINES = 20
_MAX_ECHOES, _MIN_SUFFIX = 100_000, 8
_ERROR_LINE = re.compile(r"^(?:\[\w+\]: ?)*([A-Za-z_][\w.]*)(?:: (.*))?$", re.MULTILINE)
_TORCHS_LOG = re.compile(r"(?:\[\w+\]: ?)*\[?[DVIW]\d{3,4} ")
_LAST_WORDS_S = 2.0
_CRASHES = {
    "segmentation fault": signal.SIGSEGV,
    "aborted": signal.SIGABRT,
    "bus error": signal.SIGBUS,
    "illegal instruction": signal.SIGILL,
    "floating": signal.SIGFPE,
}


class RecentOutput:
    """The end of one worker's output, and the known errors in it, however long ago they came."""

    def __init__(self) -> None:
        self.crash = self.traceback = ""
        self._last: deque[str] = deque(maxlen=_LAST_LINES)
        self._matches: dict[str, tuple[float, str]] = {}
        self._last_words = (0.0, "")

    def add(self, bodies: Sequence[str]) -> None:
        self._last.extend(bodies[-_LAST_LINES:])
        for body in bodies:
            if "\n" in body:
                if "Fatal Python error" in body[:80]:
                    self.crash = body
                elif "Traceback (" in body[:80]:
                    self.traceback = body
        now = time.monotonic()
        for signature, line in signatures.match_lines(bodies):
            if not line.lstrip().startswith("File "):
                self._matches[signature.name] = (now, shorten(signatures.error_in(line), 600))

    def note_stderr(self, bodies: Sequence[str]) -> None:
        """Python prints a `SystemExit`'s text there. torch's own warnings may follow it."""
        own = (each for each in reversed(bodies) if each.strip() and not _TORCHS_LOG.match(each))
        if line := next(own, ""):
            self._last_words = (time.time(), line)

    def last_words(self, ended_at: float) -> str:
        at, line = self._last_words
        is_last = at >= ended_at - _LAST_WORDS_S and "\n" not in line
        return shorten(line.strip(), 300) if is_last else ""

    def forget_survived(self, margin_s: float) -> None:
        """The worker has just trained on, so what it printed before that is no cause."""
        if self._matches:
            since = time.monotonic() - margin_s
            self._matches = {
                n: found for n, found in list(self._matches.items()) if found[0] > since
            }

    def matches(self) -> dict[str, str]:
        return {name: line for name, (_, line) in list(self._matches.items())}

    def crash_code(self) -> int | None:
        """The exit status that goes with a dump of `faulthandler`'s."""
        said = self.crash.partition("\n")[0].lower()
        return next((-number for words, number in _CRASHES.items() if words in said), None)

    def text(self) -> str:
        return shorten("\n".join(shorten(body, 4096) for body in list(self._last)), 16_384)

    def printed_error(self, when: float) -> Error | None:
        """For a worker that rankscope could not start in: a traceback among its last lines."""
        found = _ERROR_LINE.findall(self.traceback)
        if not found or self.traceback not in list(self._last):
            return None
        *context, (kind, message) = found
        location = stacks.locate(stacks.frames_in(self.traceback))
        earlier = [EarlierError(each[0], each[1], "") for each in context[:4]]
        return Error("printed", kind, message, when, location, self.traceback, context=earlier)


class PrintedRecords:
    """The lines that log records are about to print. They are left out, or would come twice."""

    def __init__(self) -> None:
        self._expected: OrderedDict[str, int] = OrderedDict()
        self._masker = StreamMasker()
        self._lock = threading.Lock()

    def __bool__(self) -> bool:
        return bool(self._expected)

    def expect(self, text: str, masker: Masker) -> None:
        lines = decode_block(f"{text}\n".encode(errors="backslashreplace"))
        with self._lock:
            for line in self._masker.mask(lines, masker):
                self._expected[line] = self._expected.get(line, 0) + 1
            while (
                len(self._expected) > _MAX_ECHOES
            ):  # These never came: the handler wrote elsewhere.
                self._expected.popitem(last=False)

    def remove_from(self, body: str) -> str | None:
        """What is left of one record's lines, if anything is."""
        with self._lock:
            lines = body.split("\n")
            if all(line in self._expected for line in lines):
                for line in lines:
                    self._take(line)
                return None
            for line in islice(self._expected, 4):  # It may follow an unfinished line, or a bar.
                if len(line) > _MIN_SUFFIX and len(lines) == 1 and body.endswith(line):
                    self._take(line)
                    return body.removesuffix(line)
        return body

    def _take(self, line: str) -> None:
        if self._expected.get(line, 0) > 1:
            self._expected[line] -= 1
        else:
            self._expected.pop(line, None)


class OutputSource:
    """A process whose output is exported. Its rank may become known only after its first lines."""

    def __init__(self, attributes: Attributes | None = None, span: SpanRef | None = None) -> None:
        self.attributes, self.span = attributes or {}, span
        self.recent, self.echoes = RecentOutput(), PrintedRecords()

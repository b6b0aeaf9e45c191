"""A worker's output as log records, and as evidence of how it ended."""

import re
import time
from collections import deque
from collections.abc import Callable, Sequence

from rankscope._base import stacks
from rankscope._base.errors import describe, warn_once
from rankscope._base.records import Attributes, SpanRef
from rankscope._base.status import Error
from rankscope._base.values import shorten
from rankscope._diagnosis import signatures
from rankscope._instruments.tail.stream import LineStream
from rankscope._instruments.tail.tailer import TailedFile

_LAST_LINES = 20
_ERROR_LINE = re.compile(r"^(?:\[\w+\]: ?)*([A-Za-z_][\w.]*)(?:: (.*))?$", re.MULTILINE)
_PREFIX = re.compile(r"^(?:\[\w+\]: ?)*(?:\[[DVIWEF]\d+ [^\]]*\] )?\s*(?:what\(\):\s*)?")
_WRAPPER = "terminated with exception: "


class RecentOutput:
    """The end of one worker's output, and the known errors in it, however long ago they came."""

    def __init__(self) -> None:
        self.crash = self.traceback = ""
        self._last: deque[str] = deque(maxlen=_LAST_LINES)
        self._matches: dict[str, tuple[float, str]] = {}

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
                said = _PREFIX.sub("", line.rpartition(_WRAPPER)[2])
                self._matches[signature.name] = (now, shorten(said.strip(), 600))

    def forget_survived(self, margin_s: float) -> None:
        """The worker has just trained on, so what it printed before that is no cause."""
        if self._matches:
            since = time.monotonic() - margin_s
            self._matches = {
                n: found for n, found in list(self._matches.items()) if found[0] > since
            }

    def matches(self) -> dict[str, str]:
        return {name: line for name, (_, line) in list(self._matches.items())}

    def text(self) -> str:
        return shorten("\n".join(shorten(body, 4096) for body in list(self._last)), 16_384)

    def printed_error(self, when: float) -> Error | None:
        """For a worker that rankscope could not start in: a traceback among its last lines."""
        found = _ERROR_LINE.findall(self.traceback)
        if not found or self.traceback not in list(self._last):
            return None
        *context, (kind, message) = found
        return {
            "how": "printed",
            "type": kind,
            "message": message,
            "location": stacks.locate(stacks.frames_in(self.traceback)),
            "traceback": self.traceback,
            "time": when,
            "context": [(each[0], each[1], "") for each in context[:4]],
        }


class WorkerLines(LineStream):
    def __init__(
        self,
        attributes: Attributes,
        span: SpanRef,
        recent: RecentOutput,
        learn_secrets: Callable[[], None],
    ) -> None:
        super().__init__(attributes, span)
        self._recent, self._learn_secrets = recent, learn_secrets

    def before_masking(self) -> None:
        # A worker sends a secret before it can print it, so by now that message has arrived.
        self._learn_secrets()

    def saw_records(self, bodies: Sequence[str]) -> None:
        self._recent.add(bodies)


class WorkerFile(TailedFile):
    """A stream that the user has asked torchrun to write to a file."""

    def __init__(
        self,
        path: str,
        attributes: Attributes,
        span: SpanRef,
        recent: RecentOutput,
        learn_secrets: Callable[[], None],
    ) -> None:
        super().__init__(path, attributes, span)
        self._recent, self._learn_secrets = recent, learn_secrets

    def before_masking(self) -> None:
        self._learn_secrets()

    def saw_records(self, bodies: Sequence[str]) -> None:
        self._recent.add(bodies)

    def report(self, error: Exception) -> None:
        warn_once(f"stopped reading {self.follower.path}: {describe(error)}")

"""Turning a worker's pipes and output files into log records."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress

from rankscope._base import names
from rankscope._base.errors import describe, warn_once
from rankscope._base.masking import secrets
from rankscope._base.records import Attributes
from rankscope._instruments.tail.follower import FileFollower
from rankscope._instruments.tail.lines import MAX_LINE_BYTES
from rankscope._instruments.tail.stream import LineStream
from rankscope._instruments.tail.tailer import TailedFile
from rankscope._supervisor.output import relay
from rankscope._supervisor.workers.printed import OutputSource


class _SourceLines(LineStream):
    """Lines from one worker. `own` has the attributes of the stream itself, such as its name."""

    source: OutputSource
    own: Attributes
    _catch_up: Callable[[], None]

    def before_masking(self) -> None:
        # A worker sends a secret or a log record before printing it, so read those first.
        self._catch_up()
        self._attributes, self._span = self.source.attributes | self.own, self.source.span

    def select(self, severities: list[int], bodies: list[str]) -> tuple[list[int], list[str]]:
        self.source.recent.add(bodies)
        if self.own.get(names.IOSTREAM) == "stderr":
            self.source.recent.note_stderr(bodies)
        if not self.source.echoes:
            return severities, bodies
        left = zip(severities, map(self.source.echoes.remove_from, bodies), strict=True)
        kept = [(severity, body) for severity, body in left if body is not None]
        return [severity for severity, _ in kept], [body for _, body in kept]


class TracedFile:
    """Reads ahead in a file to learn the secrets in `set -x` lines, as the relay does in a pipe."""

    def __init__(self, path: str) -> None:
        self._follower, self._open_line = FileFollower(path), b""
        self._lock = threading.Lock()

    def learn_secrets(self) -> None:
        with self._lock, suppress(OSError):
            if not os.path.isfile(self._follower.path):  # Reading a FIFO would consume it.
                return
            size = self._follower.size()
            # A read returns None once if the file was truncated or replaced, so read again.
            while data := self._follower.read() or self._follower.read():
                whole, _, rest = (self._open_line + data).rpartition(b"\n")
                self._open_line = rest[:MAX_LINE_BYTES]
                for line in relay.traced_lines(whole):
                    secrets.learn(secrets.in_trace(line.decode(errors="replace")))
                if self._follower.offset >= size:
                    return


class WorkerLines(_SourceLines):
    def __init__(self, source: OutputSource, own: Attributes, catch_up: Callable[[], None]) -> None:
        super().__init__(own)
        self.source, self.own, self._catch_up = source, own, catch_up


class WorkerFile(_SourceLines, TailedFile):
    """A stream that the user has asked torchrun to write to a file."""

    def __init__(
        self, path: str, source: OutputSource, own: Attributes, catch_up: Callable[[], None]
    ) -> None:
        super().__init__(path, own)
        self.source, self.own, self._catch_up = source, own, catch_up

    def report(self, error: Exception) -> None:
        warn_once(f"stopped reading {self.follower.path}: {describe(error)}")

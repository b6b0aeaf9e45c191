"""One thread that reads any number of files, shows their lines and exports them."""

import time
import zlib
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from rankscope._base.errors import Guard, count_dropped, describe, warn_once
from rankscope._base.records import Attributes, SpanRef
from rankscope._base.state import process
from rankscope._base.system.threads import Completion, Condition, Pacer, Wakeup, start_thread
from rankscope._instruments.tail.follower import FileFollower, OpenFile
from rankscope._instruments.tail.lines import LineSplitter, decode_block
from rankscope._instruments.tail.stream import LineStream
from rankscope._telemetry import runtime

_IDLE_AFTER_S = 2.0
_READS_PER_TURN = 16
_MAX_BACKLOG_BYTES = 16 * 2**20
_ENTRY_BYTES = 300


class _Waiting(NamedTuple):
    """Lines that have been shown but not exported. Most are read from the file again later."""

    time_ns: int
    head: list[str]
    lines: int
    file: OpenFile | None = None
    offset: int = 0
    size: int = 0
    checksum: int = 0
    wanted: bytes | None = None

    @property
    def weight(self) -> int:
        return _ENTRY_BYTES + sum(map(len, self.head)) + len(self.wanted or b"")


class TailedFile(LineStream):
    def __init__(
        self,
        path: str,
        attributes: Attributes,
        span: SpanRef | None = None,
        accept: Callable[[str], object] | None = None,
    ) -> None:
        self.follower = FileFollower(path)
        self.failed = False
        super().__init__(attributes, span)
        self._accept = accept
        self._backlog: deque[_Waiting] = deque()
        self._backlog_bytes = 0

    def show_lines(self, lines: list[str]) -> None:
        """A subclass receives here the lines that passed the filter."""

    def report(self, error: Exception) -> None:
        """A subclass is told here why the file cannot be followed further."""

    @property
    def behind(self) -> bool:
        return bool(self._backlog)

    def read(self, pace: Callable[[], None]) -> bool:
        """Read a limited amount, so that other files get their turn. True if there may be more."""
        for _ in range(_READS_PER_TURN):
            data = self.follower.read()
            if data is None:
                self._flush_line(final=True)
                self._splitter = LineSplitter()
            elif data:
                self.feed(data, time.time_ns())
                pace()
            else:
                break
        else:
            return True
        self._flush_line_if_quiet()
        return False

    def end(self) -> None:
        self._flush_line(final=True)

    def _take(self, head: list[str], time_ns: int, block: bytes = b"", back: int = 0) -> None:
        lines, wanted = head + decode_block(block), None
        if self._accept:
            wanted = bytes(bool(self._accept(line + "\n")) for line in lines)
            lines = _select(lines, wanted)
        if not lines:
            return
        self.show_lines(lines)
        now, file = time_ns, self.follower.file
        pipeline = runtime.current()
        if not (self._backlog or (pipeline and pipeline.congested())):
            self._export(lines, now)
            return
        if block and file and file.seekable:
            place = (file, self.follower.offset - back, len(block), zlib.crc32(block))
            waiting = _Waiting(now, head, len(lines), *place, wanted)
        else:
            waiting = _Waiting(now, lines, len(lines))
        self._backlog.append(waiting)
        self._backlog_bytes += waiting.weight
        while self._backlog_bytes > _MAX_BACKLOG_BYTES:
            count_dropped("logs", "queue_full", self._pop().lines)

    def _pop(self) -> _Waiting:
        waiting = self._backlog.popleft()
        self._backlog_bytes -= waiting.weight
        return waiting

    def catch_up(self, flush: bool) -> bool:
        """Export waiting lines while there is room for them. True if any were."""
        moved = False
        while self._backlog and not ((pipeline := runtime.current()) and pipeline.congested()):
            waiting, moved = self._pop(), True
            block = waiting.file.read(waiting.offset, waiting.size) if waiting.file else b""
            if zlib.crc32(block) != waiting.checksum:
                count_dropped("logs", "file_truncated", waiting.lines)
                continue
            lines = waiting.head + decode_block(block)
            if waiting.wanted is not None:
                lines = _select(lines, waiting.wanted)
            self._export(lines, waiting.time_ns)
        if not self._backlog:
            self.flush_traceback(flush)
        return moved

    def abandon(self) -> None:
        while self._backlog:
            count_dropped("logs", "shutdown", self._pop().lines)
        if not self.failed:
            self.failed = True
            count_dropped("logs", "shutdown", self.follower.unread_lines())


def _select(lines: list[str], wanted: bytes) -> list[str]:
    return [line for line, keep in zip(lines, wanted, strict=True) if keep]


class Tailer:
    def __init__(
        self, files: Sequence[TailedFile], interval: float, idle_interval: float = 0.0
    ) -> None:
        """With an `idle_interval`, files that have been quiet for a while are read less often."""
        self._idle_interval = max(idle_interval, interval, 0.001)
        self.progress = 0
        self.all_read = Completion()
        """Done once `finish` was called and every file has been read to its end."""
        self._files = files
        self._interval = max(interval, 0.001)
        self._wakeup = Wakeup()
        self._pace = Pacer()
        self._requests: deque[Completion] = deque()
        self._finishing = False
        self._ended = False

    def start(self, name: str) -> None:
        # The pipeline starts on the caller's thread, since ours cannot install a signal handler.
        runtime.current()
        process.sources.append(self)
        start_thread(f"tail-{name}", self._run)

    def finish(self) -> None:
        self._finishing = self._pace.hurried = True
        self._wakeup.set()

    def drain(self) -> Condition:
        request = Completion()
        self._requests.append(request)
        self._wakeup.set()
        return lambda: request.done or self._ended

    def abandon(self) -> None:
        for file in self._files:
            with Guard("counting unsent lines"):
                file.abandon()

    def _run(self) -> None:
        try:
            self._follow()
            self.all_read.done = True
            # The collector is behind. The lines stay in their files, which are kept open.
            while any(file.behind for file in self._files):
                self._catch_up(flush=True)
                self._wakeup.wait(0.01)
        finally:
            self._ended = self.all_read.done = True
            if self in process.sources:
                process.sources.remove(self)

    def _follow(self) -> None:
        limits: dict[TailedFile, int] | None = None
        while True:
            asked = len(self._requests)
            if self._finishing and limits is None:
                limits = {file: file.follower.size() for file in self._files}
            more = False
            for file in self._files:
                # A writer that outlives `finish` must not keep us reading for ever.
                if self._attempt(file, lambda file: file.read(self._pace)):
                    more |= limits is None or file.follower.offset <= limits[file]
            last = limits is not None and not more
            if last:
                for file in self._files:
                    self._attempt(file, TailedFile.end)
            self._catch_up(flush=last or (bool(asked) and not more))
            behind = any(file.behind for file in self._files)
            if last:
                return
            if more:
                self.progress += 1
                continue
            if not behind:
                for _ in range(asked):
                    self._requests.popleft().done = True
            quiet = (
                time.monotonic() - max(file.last_read for file in self._files) if self._files else 0
            )
            pause = self._idle_interval if quiet > _IDLE_AFTER_S else self._interval
            self._wakeup.wait(min(self._interval, 0.02) if behind else pause)

    def _catch_up(self, flush: bool) -> None:
        for file in self._files:
            try:
                self.progress += file.catch_up(flush)
            except Exception as error:
                file.report(error)
                file.abandon()

    def _attempt(self, file: TailedFile, action: Callable[[TailedFile], bool | None]) -> bool:
        if file.failed:
            return False
        try:
            return bool(action(file))
        except Exception as error:
            if isinstance(error, OSError) and not isinstance(error, IsADirectoryError):
                warn_once(f"cannot read {file.follower.path} ({describe(error)}); retrying")
            else:
                file.failed = True
                file.report(error)
            return False

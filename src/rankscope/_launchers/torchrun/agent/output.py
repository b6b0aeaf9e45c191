"""Capturing every worker's output, while the console shows what it would have shown."""

import mmap
import os
from collections import deque
from collections.abc import Sequence

from rankscope._base import names, streams
from rankscope._base.errors import describe, warn_once
from rankscope._base.records import Attributes, SpanRef
from rankscope._base.values import shorten
from rankscope._instruments.tail.tailer import TailedFile

CONSOLE_DESCRIPTORS = {"stdout": 1, "stderr": 2}
_LAST_LINES = 20
_RECLAIM_BYTES = 2**20


class LastWords:
    """The end of one worker's output."""

    def __init__(self) -> None:
        self.records: deque[str] = deque(maxlen=_LAST_LINES)

    def text(self) -> str:
        return shorten("\n".join(shorten(body, 4096) for body in list(self.records)), 16_384)

    def last_starting_with(self, *phrases: str) -> str:
        matching = (b for b in reversed(list(self.records)) if any(p in b[:80] for p in phrases))
        return next(matching, "")


class WorkerStream(TailedFile):
    """Workers write to files and not to pipes, so no fate of the agent can block or kill them."""

    def __init__(
        self,
        wanted_path: str,
        scratch_path: str,
        stream: str,
        attributes: Attributes,
        span: SpanRef,
        last_words: LastWords,
    ) -> None:
        """`wanted_path` is where torch would have sent the stream. Empty means the console."""
        self.name, self.local_rank = stream, attributes[names.LOCAL_RANK]
        self._is_scratch = wanted_path in ("", os.devnull)
        self.path = scratch_path if self._is_scratch else wanted_path
        self._console = CONSOLE_DESCRIPTORS[stream] if wanted_path == "" else None
        self._last_words = last_words
        self._reclaimed = 0
        located = {names.IOSTREAM: stream, names.FILE_PATH: os.path.abspath(self.path)}
        super().__init__(self.path, attributes | located, span)

    def show_bytes(self, data: bytes) -> None:
        if self._console is not None:
            try:
                # Zeros are what a write leaves behind it after `> /dev/stderr` emptied the file.
                streams.write_all(self._console, data.replace(b"\0", b""))
            except OSError as error:
                self._console = None
                warn_once(f"cannot show the workers' output ({describe(error)}); export carries on")
        if self._is_scratch and not self.behind:
            self._reclaim()

    def _reclaim(self) -> None:
        """Give back the disk under what has been read. The writer's offset is not disturbed."""
        size = self.follower.offset - self._reclaimed - _RECLAIM_BYTES
        size -= size % _RECLAIM_BYTES
        if size <= 0:
            return
        try:
            with (
                open(self.path, "r+b") as file,
                mmap.mmap(file.fileno(), size, offset=self._reclaimed) as view,
            ):
                view.madvise(mmap.MADV_REMOVE)
            self._reclaimed += size
        except (AttributeError, OSError, ValueError):
            self._is_scratch = False  # Not on this system. The file lasts as the attempt does.

    def saw_records(self, bodies: Sequence[str]) -> None:
        self._last_words.records.extend(bodies[-_LAST_LINES:])

    def report(self, error: Exception) -> None:
        warn_once(f"stopped reading {self.path}: {describe(error)}")

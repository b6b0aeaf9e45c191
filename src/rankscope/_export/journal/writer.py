"""Appending to one process's segments."""

import errno
import itertools
import os
import time
from collections.abc import Callable, Iterator

from rankscope._base.descriptors import SharedFile
from rankscope._base.errors import count_dropped
from rankscope._base.records import Signal
from rankscope._export.journal import frames, layout
from rankscope._export.journal.layout import Category, Segment
from rankscope._export.journal.retention import enforce_cap, remove

_MAX_SEGMENT_BYTES = 4 * 2**20
_CAP_CHECK_S = 60.0
_CREATE = os.O_RDWR | os.O_CREAT | os.O_EXCL | os.O_APPEND


class _OpenSegment(SharedFile):
    def __init__(self, segment: Segment) -> None:
        self.segment = segment
        self.size = self.items = 0
        self.descriptor = os.open(segment.path, _CREATE, 0o600)
        self.write(frames.FILE_HEADER)

    def write(self, data: bytes) -> None:
        if os.write(self.descriptor, data) != len(data):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        self.size += len(data)


class Writer:
    """Takes no lock: one `write` in append mode is atomic, and a signal handler may record."""

    def __init__(self, directory: str, max_bytes: int) -> None:
        os.makedirs(directory, mode=0o700, exist_ok=True)
        self.directory = directory
        self.name = layout.unique_label()
        self._max_bytes = max_bytes
        self._segment_bytes = min(_MAX_SEGMENT_BYTES, max_bytes // 256)
        self._open: dict[Category, _OpenSegment] = {}
        self._filled: dict[Segment, tuple[int, int]] = {}
        self._numbers = {category: itertools.count() for category in Category}
        self._unchecked_bytes = 0
        self._check_due = self._heartbeat_due = 0.0
        self._lock_path = layout.lock_path(directory, self.name)
        self._lock = os.open(self._lock_path, _CREATE, 0o600)
        layout.try_lock(self._lock)

    def append(
        self, category: Category, payload: bytes, items: int, time_ns: int | None = None
    ) -> None:
        file = self._open.get(category)
        if file is None or file.size >= self._segment_bytes:
            file = self._roll(category)
        file.write(frames.pack(payload, items, time_ns or time.time_ns()))
        file.items += items

    def _roll(self, category: Category) -> _OpenSegment:
        if full := self._open.get(category):
            self._unchecked_bytes += full.size
            if category is not Category.INTERIM:
                self._filled[full.segment] = (full.size, full.items)
        segment = Segment(self.directory, self.name, category, next(self._numbers[category]))
        file = _OpenSegment(segment)
        # Two threads may roll at once. Readers take the highest number for the open one.
        if self._open.setdefault(category, file).segment.number < segment.number:
            self._open[category] = file
        if category is Category.INTERIM:
            remove(segment._replace(number=segment.number - 2))
        if self._unchecked_bytes > self._max_bytes // 8:  # A burst has outrun `maintain`.
            self._enforce_cap()
        return file

    def maintain(self) -> None:
        """Show that the writer lives, and keep the directory under its cap."""
        if os.fstat(self._lock).st_nlink == 0:
            raise FileNotFoundError(errno.ENOENT, "it was deleted")
        now = time.monotonic()
        if now >= self._heartbeat_due:
            self._heartbeat_due = now + layout.HEARTBEAT_S
            os.utime(self._lock_path)
        if self._unchecked_bytes or now >= self._check_due:
            self._check_due = now + _CAP_CHECK_S
            self._enforce_cap()

    def _enforce_cap(self) -> None:
        self._unchecked_bytes = 0
        kept = enforce_cap(self.directory, self._max_bytes)
        self._filled = {key: value for key, value in list(self._filled.items()) if key in kept}

    def orphaned_frames(self, sent_to: Callable[[str], int]) -> Iterator[tuple[Signal, bytes, int]]:
        """The unsent frames of open segments that have been deleted."""
        for category, file in list(self._open.items()):
            if category is not Category.INTERIM and os.fstat(file.descriptor).st_nlink == 0:
                for frame in frames.scan(file.descriptor, sent_to(file.segment.path)):
                    if isinstance(frame, frames.Frame):
                        yield category.signal, frame.payload, frame.items

    def count_deleted(self, sent_to: Callable[[str], int]) -> None:
        """Count as dropped the filled segments that were deleted before they were all sent."""
        still_open = {file.segment for file in list(self._open.values())}
        for segment, (size, items) in list(self._filled.items()):
            gone = segment not in still_open and not os.path.exists(segment.path)
            if gone and sent_to(segment.path) < size:
                count_dropped(segment.category.signal, "journal_failed", items)

    def close(self) -> None:
        try:
            os.unlink(self._lock_path)
        except OSError:
            pass
        self.release_after_fork()

    def release_after_fork(self) -> None:
        self._open = {}
        lock, self._lock = self._lock, -1
        if lock >= 0:
            os.close(lock)

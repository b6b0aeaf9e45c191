"""Appending frames to one process's segment files."""

import errno
import itertools
import os
import time
from collections.abc import Callable
from contextlib import suppress

from rankscope._base.errors import count_dropped
from rankscope._base.system.descriptors import SharedFile, move_aside
from rankscope._export.journal import directories, frames, layout, retention
from rankscope._export.journal.layout import Category, Segment

_MAX_SEGMENT_BYTES = 4 * 2**20
_RESERVE_BYTES = 2**19
_CREATE = os.O_RDWR | os.O_CREAT | os.O_EXCL | os.O_APPEND


class _PrivateFile(SharedFile):
    def __init__(self, path: str) -> None:
        self.descriptor = move_aside(os.open(path, _CREATE, 0o600))

    def is_deleted(self) -> bool:
        return os.fstat(self.descriptor).st_nlink == 0


class _OpenSegment(_PrivateFile):
    def __init__(self, segment: Segment) -> None:
        super().__init__(segment.path)
        self.segment = segment
        self.size = self.items = 0
        self.failed = False
        self.write(frames.FILE_HEADER)

    def write(self, data: bytes) -> None:
        try:
            written = os.write(self.descriptor, data)
            if written != len(data):
                # Remove the partial frame, which would read as damage. It is retried later.
                os.ftruncate(self.descriptor, os.fstat(self.descriptor).st_size - written)
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        except OSError:
            self.failed = True
            if not self.items:
                retention.remove(self.segment)
            raise
        self.size += len(data)


class Writer:
    """It takes no lock, because a signal handler may record. One appending `write` is atomic."""

    def __init__(self, directory: str, max_bytes: int) -> None:
        self.directory = directory
        self.name = layout.unique_label()
        self._max_bytes = max_bytes
        self._segment_bytes = min(_MAX_SEGMENT_BYTES, max_bytes // 256)
        self._open: dict[Category, _OpenSegment] = {}
        self._filled: dict[Segment, tuple[int, int]] = {}
        self._numbers = {category: itertools.count() for category in Category}
        self._unchecked_bytes = 0
        self._heartbeat_due = 0.0
        self._lock_path = layout.lock_path(directory, self.name)
        self._lock: _PrivateFile | None = None
        self._reserve: _PrivateFile | None = None
        self._incomplete = False

    def open(self, with_reserve: bool = False) -> "Writer":
        """Make the directory and the lock file. `with_reserve` sets some disk space aside."""
        directories.make(self.directory)
        with suppress(FileNotFoundError):
            os.unlink(self._lock_path)
        self._lock = _PrivateFile(self._lock_path)
        layout.try_lock(self._lock.descriptor)
        if with_reserve:
            with suppress(OSError):
                self._reserve = _PrivateFile(path := f"{self.directory}/.{self.name}.reserve")
                os.unlink(path)
                os.write(self._reserve.descriptor, os.urandom(_RESERVE_BYTES))
        return self

    def release_reserve(self) -> None:
        """Free the reserved space, so that the verdict can be written even on a full disk."""
        self._reserve = None

    def append(
        self, category: Category, payload: bytes, items: int, time_ns: int | None = None
    ) -> None:
        file = self._open.get(category)
        if file is None or file.size >= self._segment_bytes or file.failed:
            file = self._roll(category)
        file.write(frames.pack(payload, items, time_ns or time.time_ns()))
        file.items += items

    def _roll(self, category: Category) -> _OpenSegment:
        """Start the category's next segment."""
        segment = Segment(self.directory, self.name, category, next(self._numbers[category]))
        file = _OpenSegment(segment)
        if (full := self._open.get(category)) and full.items:
            self._unchecked_bytes += full.size
            if category is not Category.INTERIM:
                self._filled[full.segment] = (full.size, full.items)
        # Two threads may roll at once. The higher number wins, as readers expect.
        if self._open.setdefault(category, file).segment.number < segment.number:
            self._open[category] = file
        if category is Category.INTERIM:
            retention.remove(segment._replace(number=segment.number - 2))
        # A burst of writes came before the next call of `maintain`.
        if self._unchecked_bytes > self._max_bytes // 8:
            self._enforce_cap()
        return file

    def streams(self) -> dict[layout.Stream, list[Segment]]:
        """Return this writer's segments, in the form that `layout.streams` returns."""
        segments = {*list(self._filled), *(file.segment for file in list(self._open.values()))}
        return layout.by_stream(segments)

    def maintain(self) -> None:
        """Touch the lock file to show that the writer is alive, and enforce the size cap."""
        if self._lock is None:
            return
        if self._lock.is_deleted():
            raise FileNotFoundError(errno.ENOENT, "it was deleted")
        due = time.monotonic() >= self._heartbeat_due
        if due:
            self._heartbeat_due = time.monotonic() + layout.HEARTBEAT_S
            os.utime(self._lock_path)
        if self._unchecked_bytes or (due and retention.claim_check(self.directory)):
            self._enforce_cap()

    def _enforce_cap(self) -> None:
        self._unchecked_bytes = 0
        kept = retention.enforce_cap(self.directory, self._max_bytes)
        self._filled = {key: value for key, value in list(self._filled.items()) if key in kept}

    def mark_incomplete(self, incomplete: bool) -> None:
        """Mark that records are missing. The mark is the lock file's size, which takes no space."""
        self._incomplete = incomplete
        with suppress(OSError):
            os.truncate(self._lock_path, int(incomplete))

    def reopen(self, sent_to: Callable[[str], int]) -> list[tuple[Category, bytes, int]]:
        """Make the directory again if it was deleted. Return the unsent frames that were saved."""
        with suppress(OSError):  # The job may have closed our descriptors.
            if self._lock and not self._lock.is_deleted():
                return []
        self.open()
        lost, self._open, orphans = self._open, {}, []
        for segment, (size, items) in list(self._filled.items()):
            if not os.path.exists(segment.path):
                del self._filled[segment]
                if sent_to(segment.path) < size:
                    count_dropped(segment.category.signal, "journal_failed", items)
        for category, file in lost.items():
            with suppress(OSError):
                # A deleted file can still be read through its open descriptor.
                if file.is_deleted():
                    found = frames.scan(file.descriptor, sent_to(file.segment.path))
                    orphans += [
                        (category, f.payload, f.items) for f in found if isinstance(f, frames.Frame)
                    ]
        return orphans

    def close(self) -> None:
        if not self._incomplete:
            with suppress(OSError):
                os.unlink(self._lock_path)
        self.release_after_fork()

    def release_after_fork(self) -> None:
        self._open, self._lock, self._reserve = {}, None, None

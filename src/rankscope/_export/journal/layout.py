"""The names of a journal's files, and the locks and cursors beside them.

Each process is a writer. It appends to one stream for each category, and a stream is a numbered
series of segment files.
"""

import fcntl
import os
import re
import socket
import struct
import time
import zlib
from collections.abc import Iterable
from enum import Enum
from typing import NamedTuple

from rankscope._base.records import Signal

DEFAULT_ROOT = "rankscope-runs"
TASKS = ".tasks"
"""The folder, under a journal's root, through which a job's separate tasks exchange messages."""
SEGMENT_SUFFIX, CURSOR_SUFFIX, LOCK_SUFFIX = ".rsj", ".sent", ".lock"
HEARTBEAT_S = 5.0
_SEGMENT_NAME = re.compile(r"(.+)\.([a-z]+)\.([0-9]{6,18})\.rsj")
LOCK_NAME = re.compile(r"[A-Za-z0-9-]*_[0-9]+_[0-9a-f]{8}\.lock")
_CURSOR = struct.Struct("<QQ")


class Category(Enum):
    """What a stream holds. When space runs out, the lowest `priority` is deleted first."""

    LIFECYCLE = ("lifecycle", "logs", 4)
    PHASES = ("phases", "traces", 4)
    ERRORS = ("errors", "logs", 3)
    EVENTS = ("events", "logs", 2)
    SPANS = ("spans", "traces", 1)
    LINES = ("lines", "logs", 0)
    METRICS = ("metrics", "metrics", 0)
    INTERIM = ("interim", "metrics", 0)
    """Snapshots between two exports. Only the last one is sent, and only if its writer died."""
    VALUES = ("values", "metrics", 1)
    """Each value of a gauge, with its step. Never sent: the collector gets the gauge itself."""

    def __init__(self, label: str, signal: Signal, priority: int) -> None:
        self.label, self.signal, self.priority = label, signal, priority


_CATEGORIES = {category.label: category for category in Category}


class Segment(NamedTuple):
    directory: str
    writer: str
    category: Category
    number: int

    @property
    def path(self) -> str:
        return (
            f"{self.directory}/{self.writer}.{self.category.label}.{self.number:06}{SEGMENT_SUFFIX}"
        )


Stream = tuple[str, Category]
Streams = dict[Stream, list[Segment]]


def host_label() -> str:
    return re.sub(r"[^A-Za-z0-9-]", "-", socket.gethostname())[:64]


def unique_label() -> str:
    return f"{host_label()}_{os.getpid()}_{os.urandom(4).hex()}"


def new_run_directory() -> str:
    return os.path.join(DEFAULT_ROOT, f"{time.strftime('%Y%m%d-%H%M%S')}_{unique_label()}")


def by_stream(segments: Iterable[Segment]) -> Streams:
    found: Streams = {}
    for segment in sorted(segments, key=lambda segment: segment.number):
        found.setdefault((segment.writer, segment.category), []).append(segment)
    return found


def streams(
    directory: str, foreign: list[str] | None = None, skipped: set[str] | None = None
) -> Streams:
    """Return a directory's segments by writer and category, oldest first.

    The paths of other files are appended to `foreign`. Writers in `skipped` are left out, and one
    that has no files left is removed from that set.
    """
    segments, present = [], set()
    with os.scandir(directory) as entries:
        for name in (entry.name for entry in entries):
            if skipped and (writer := name.partition(".")[0]) in skipped:
                present.add(writer)
            elif (match := _SEGMENT_NAME.fullmatch(name)) and match[2] in _CATEGORIES:
                segments.append(Segment(directory, match[1], _CATEGORIES[match[2]], int(match[3])))
            elif foreign is not None and not name.endswith((CURSOR_SUFFIX, LOCK_SUFFIX)):
                foreign.append(os.path.join(directory, name))
    if skipped:
        skipped &= present
    return by_stream(segments)


def without_values(found: Streams) -> Streams:
    """Return the streams that are meant for a collector."""
    return {stream: each for stream, each in found.items() if stream[1] is not Category.VALUES}


def try_lock(descriptor: int, mode: int = fcntl.LOCK_EX) -> bool:
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        pass  # The file system has no locks. At worst, a request is then sent twice.
    return True


def unlock(descriptor: int) -> None:
    """Unlock explicitly. Closing is not enough, because a forked child shares the lock."""
    try_lock(descriptor, fcntl.LOCK_UN)


def lock_path(directory: str, writer: str) -> str:
    return f"{directory}/{writer}{LOCK_SUFFIX}"


def writer_alive(directory: str, writer: str) -> bool:
    """A live writer holds a lock on its lock file, and touches the file every few seconds."""
    try:
        descriptor = os.open(lock_path(directory, writer), os.O_RDONLY)
    # After other errors, such as too many open files, assume that it is alive.
    except OSError as error:
        return not isinstance(error, FileNotFoundError | PermissionError)
    try:
        # Some shared file systems have no locks, or do not show them to other hosts. The file's age
        # decides there.
        locks_tell = writer.startswith(f"{host_label()}_")
        try:
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except OSError:
            locks_tell = False
        return not locks_tell and time.time() - os.fstat(descriptor).st_mtime < 6 * HEARTBEAT_S
    finally:
        os.close(descriptor)


def is_incomplete(directory: str, writer: str) -> bool:
    """Return whether the writer had records that it could not write."""
    try:
        return os.stat(lock_path(directory, writer)).st_size > 0
    except OSError:
        return False


class Cursor(NamedTuple):
    """How far a segment has been sent, as offsets in bytes."""

    acknowledged: int = 0
    offered: int = 0
    """The end of the request in flight, so that a retry sends exactly the same request."""

    def pack(self) -> bytes:
        fields = _CURSOR.pack(*self)
        return fields + zlib.crc32(fields).to_bytes(4, "little")

    @staticmethod
    def unpack(data: bytes) -> "Cursor":
        """Read a cursor. A damaged one starts from the beginning, which only sends data again."""
        if len(data) < _CURSOR.size:
            return Cursor()
        cursor = Cursor(*_CURSOR.unpack_from(data))
        return cursor if cursor.pack() == data else Cursor()


def read_cursor(segment: Segment) -> Cursor:
    try:
        with open(segment.path + CURSOR_SUFFIX, "rb") as file:
            return Cursor.unpack(file.read(64))
    except OSError:
        return Cursor()

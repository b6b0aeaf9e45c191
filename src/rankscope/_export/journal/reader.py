"""Reading a journal's files. Damaged data is skipped with a warning."""

import errno
import math
import os
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from google.protobuf.message import DecodeError

from rankscope._base.errors import describe, warn_once
from rankscope._export.journal import frames, layout
from rankscope._export.journal.frames import Damage, Frame, NewerFormat, UnreadableSegment
from rankscope._export.journal.layout import Category, Segment, Streams
from rankscope._export.otlp.messages import SCHEMAS

_FIRST_WINDOW_BYTES = 2**14
_TRANSIENT = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)


def report_damage(segment: Segment, damage: Damage) -> None:
    what = "an unfinished last record" if damage.torn else "damaged data"
    warn_once(
        f"{segment.path}: skipped {what} ({damage.end - damage.start} bytes at {damage.start})",
        key=segment.path,
    )


def open_segment(segment: Segment) -> int | None:
    """Open a segment, or return None if it is gone or unreadable.

    Raises `NewerFormat`, or an `OSError` if the process is short of descriptors or memory.
    """
    try:
        descriptor = os.open(segment.path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            frames.check_header(descriptor, segment.path)
        except BaseException:
            os.close(descriptor)
            raise
    except FileNotFoundError:  # The size cap has deleted it since it was listed.
        return None
    except NewerFormat:
        raise
    except (OSError, UnreadableSegment) as error:
        if getattr(error, "errno", None) in _TRANSIENT:
            raise
        warn_once(f"skipping {segment.path}: {describe(error)}")
        return None
    return descriptor


def _is_being_written(segment: Segment, damage: Damage, descriptor: int) -> bool:
    """Return whether a partial frame is still being written, or was finished since our read."""
    return damage.torn and (
        layout.writer_alive(segment.directory, segment.writer)
        or os.fstat(descriptor).st_size > damage.end
    )


def read_frames(segment: Segment, last_bytes: int | None = None) -> Iterator[Frame]:
    """Yield all of a segment's frames, or those within its `last_bytes`."""
    descriptor = open_segment(segment)
    if descriptor is None:
        return
    try:
        start = 0 if last_bytes is None else os.fstat(descriptor).st_size - last_bytes
        for entry in frames.scan(descriptor, start):
            if isinstance(entry, Frame):
                yield entry
            elif entry.start == start > len(frames.FILE_HEADER):
                continue  # We began in the middle of a frame.
            elif not _is_being_written(segment, entry, descriptor):
                report_damage(segment, entry)
    finally:
        os.close(descriptor)


class StreamReader:
    """Reads a stream from where it last stopped. It keeps no file open, as there can be many."""

    def __init__(self) -> None:
        self._number, self._offset = -1, 0

    def read(self, segments: Sequence[Segment], most_bytes: int) -> list[Frame]:
        """Return the next frames, about `most_bytes` of them. An empty list means the end."""
        for segment in segments:
            if segment.number > self._number:
                self._number, self._offset = segment.number, 0
            if segment.number == self._number and (found := self._read(segment, most_bytes)):
                return found
        return []

    def _read(self, segment: Segment, most_bytes: int) -> list[Frame]:
        found: list[Frame] = []
        if size_of(segment) <= self._offset or (descriptor := open_segment(segment)) is None:
            return found
        try:
            for entry in frames.scan(descriptor, self._offset):
                if isinstance(entry, Frame):
                    found.append(entry)
                elif _is_being_written(segment, entry, descriptor):
                    break
                else:
                    report_damage(segment, entry)
                self._offset = entry.end
                if found and entry.end - found[0].start >= most_bytes:
                    break
        finally:
            os.close(descriptor)
        return found


def size_of(segment: Segment) -> int:
    try:
        return os.stat(segment.path).st_size
    except OSError:
        return 0


def decode(category: Category, frame: Frame) -> Any:
    request = SCHEMAS[category.signal].request()
    try:
        request.ParseFromString(frame.payload)
    except DecodeError:
        warn_once(f"skipped a {category.label} record that is not an OTLP request")
        request.Clear()
    return request


def newest_first(segments: Sequence[Segment]) -> Iterator[tuple[Segment, Frame]]:
    """Yield a stream's frames from its end, reading little more of it than is consumed."""
    for segment in reversed(segments):
        window, reached, size = _FIRST_WINDOW_BYTES, math.inf, size_of(segment)
        while True:
            is_whole = window >= size
            found = list(read_frames(segment, None if is_whole else window))
            yield from ((segment, frame) for frame in reversed(found) if frame.start < reached)
            if is_whole:
                break
            window, reached = window * 8, min([reached, *(frame.start for frame in found[:1])])


def snapshots(segments: Sequence[Segment]) -> Iterator[list[tuple[Segment, Frame]]]:
    """Yield the frames of each snapshot in a metrics stream, the newest snapshot first."""
    for _, found in groupby(newest_first(segments), key=lambda each: each[1].time_ns):
        yield list(found)[::-1]


def last_snapshot(segments: Sequence[Segment]) -> list[tuple[Segment, Frame]]:
    return next(snapshots(segments), [])


def final_interim(found: Streams, writer: str) -> list[tuple[Segment, Frame]]:
    """Return a writer's last interim snapshot, unless an export came after it."""
    interim = last_snapshot(found.get((writer, Category.INTERIM), ()))
    exported = last_snapshot(found.get((writer, Category.METRICS), ())) if interim else []
    return [] if exported and exported[0][1].time_ns >= interim[0][1].time_ns else interim

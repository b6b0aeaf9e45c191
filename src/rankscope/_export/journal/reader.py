"""Finding journals and reading them. Damage costs only itself, with a message."""

import errno
import os
from collections.abc import Iterator, Sequence
from typing import Any

from google.protobuf.message import DecodeError

from rankscope._base.errors import describe, warn_once
from rankscope._export.journal import frames, layout
from rankscope._export.journal.frames import Damage, Frame, NewerFormat, UnreadableSegment
from rankscope._export.journal.layout import Category, Segment
from rankscope._export.otlp.messages import SCHEMAS

_MAX_DEPTH = 3
_PASSING = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)


class NoJournal(Exception):
    pass


def report_damage(segment: Segment, damage: Damage) -> None:
    what = "an unfinished last record" if damage.torn else "damaged data"
    warn_once(
        f"{segment.path}: skipped {what} ({damage.end - damage.start} bytes at {damage.start})",
        key=segment.path,
    )


def open_segment(segment: Segment) -> int | None:
    """A descriptor for a sound segment. Raises `NewerFormat` or a passing error, or warns."""
    try:
        descriptor = os.open(segment.path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            frames.check_header(descriptor, segment.path)
        except BaseException:
            os.close(descriptor)
            raise
    except FileNotFoundError:  # Evicted since it was listed.
        return None
    except NewerFormat:
        raise
    except (OSError, UnreadableSegment) as error:
        if getattr(error, "errno", None) in _PASSING:
            raise
        warn_once(f"skipping {segment.path}: {describe(error)}")
        return None
    return descriptor


def read_frames(segment: Segment) -> Iterator[Frame]:
    descriptor = open_segment(segment)
    if descriptor is None:
        return
    try:
        for entry in frames.scan(descriptor):
            if isinstance(entry, Frame):
                yield entry
            elif not (entry.torn and layout.writer_alive(segment.directory, segment.writer)):
                report_damage(segment, entry)
    finally:
        os.close(descriptor)


def decode(category: Category, frame: Frame) -> Any:
    request = SCHEMAS[category.signal].request()
    try:
        request.ParseFromString(frame.payload)
    except DecodeError:
        warn_once(f"skipped a {category.label} record that is not an OTLP request")
        request.Clear()
    return request


def last_snapshot(segments: Sequence[Segment]) -> list[tuple[Segment, Frame]]:
    """The frames of a metrics stream's newest snapshot."""
    newest: list[tuple[Segment, Frame]] = []
    for segment in reversed(segments):
        earlier: list[tuple[Segment, Frame]] = []
        only_one = True
        for frame in read_frames(segment):
            if earlier and frame.time_ns != earlier[-1][1].time_ns:
                earlier, only_one = [], False
            earlier.append((segment, frame))
        if newest and earlier and earlier[0][1].time_ns != newest[0][1].time_ns:
            break
        newest = earlier + newest
        if not only_one:
            break
    return newest


def final_interim(
    found: dict[layout.Stream, list[Segment]], writer: str
) -> list[tuple[Segment, Frame]]:
    """A writer's last interim snapshot, if no export came after it."""
    interim = last_snapshot(found.get((writer, Category.INTERIM), ()))
    exported = last_snapshot(found.get((writer, Category.METRICS), ())) if interim else []
    return [] if exported and exported[0][1].time_ns >= interim[0][1].time_ns else interim


def find_directories(roots: Sequence[str]) -> list[str]:
    """The directories at or under `roots` that hold segments."""
    directories: dict[str, None] = {}
    for root in roots:
        if not os.path.isdir(root):
            raise NoJournal(f"{root} is not a directory")
        found = list(_walk(os.path.realpath(root), _MAX_DEPTH))
        if not found:
            raise NoJournal(
                f"no journal in {root}: looked for *{layout.SEGMENT_SUFFIX} files there and "
                f"{_MAX_DEPTH} levels below. `rankscope run` writes them under ./rankscope-runs, "
                "or under RANKSCOPE_DIR if that is set"
            )
        directories.update(dict.fromkeys(found))
    return list(directories)


def _walk(directory: str, depth: int) -> Iterator[str]:
    others: list[str] = []
    try:
        found = layout.streams(directory, others)
    except OSError as error:
        warn_once(f"skipping {directory}: {describe(error)}")
        return
    if found:
        yield directory
    for path in sorted(others):
        if os.path.isdir(path):
            if depth:
                yield from _walk(path, depth - 1)
        elif found and not os.path.basename(path).startswith("."):
            warn_once(f"ignoring {path}, which is not part of a journal")

"""Removing whole journals, and measuring beforehand how much of them is unsent."""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path

from rankscope._export.journal import directories, frames, layout, reader
from rankscope._export.journal.layout import Category, Segment
from rankscope._export.journal.retention import STAMP, remove


def was_shipped(segments: Iterable[Segment]) -> bool:
    """Return whether shipping was ever tried. A shipper makes its cursor file before it tries."""
    return any(os.path.exists(segment.path + layout.CURSOR_SUFFIX) for segment in segments)


def unsent_bytes(found: layout.Streams) -> int:
    total = 0
    for (writer, category), segments in layout.without_values(found).items():
        if category is Category.INTERIM:  # Only the last snapshot is ever sent.
            final = reader.final_interim(found, writer)
            spans = [(segment, frame.start, frame.end) for segment, frame in final]
        else:
            spans = [(each, len(frames.FILE_HEADER), reader.size_of(each)) for each in segments]
        for segment, start, end in spans:
            total += max(end - max(layout.read_cursor(segment).acknowledged, start), 0)
    return total


def remove_writers(directory: str, found: layout.Streams) -> None:
    for (writer, _), segments in found.items():
        for segment in segments:
            remove(segment)
        with contextlib.suppress(FileNotFoundError):
            os.unlink(layout.lock_path(directory, writer))


def _is_left_over(path: Path) -> bool:
    """Return whether this is our time stamp, our `.gitignore`, or a dead writer's lock file."""
    is_lock = layout.LOCK_NAME.fullmatch(path.name)
    return (
        path.name == STAMP
        or directories.is_our_gitignore(path)
        or bool(is_lock and not layout.writer_alive(str(path.parent), path.stem))
    )


def remove_empty(journals: Iterable[str], roots: Iterable[str]) -> None:
    """Remove journal directories that have no data left, and their parents below `roots`."""
    kept = [Path(root).resolve() for root in roots]
    for directory in map(Path, journals):
        with contextlib.suppress(OSError):
            for each in (directory, *directory.parents):
                if each in kept or not any(map(each.is_relative_to, kept)):
                    break
                left = list(each.iterdir())
                for path in left if all(map(_is_left_over, left)) else ():
                    path.unlink()
                each.rmdir()

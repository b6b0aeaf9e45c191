"""Keeping a journal directory under its size cap, by deleting the least important segments."""

import contextlib
import os
import time
from collections.abc import Container

from rankscope._base.errors import count_dropped
from rankscope._export.journal import frames, layout
from rankscope._export.journal.layout import Category, Segment

_BLOCK_BYTES = 4096
_CHECK_EVERY_S = 60.0
STAMP = ".checked"
# One metrics segment in this many is kept longer, so that a long job's curves stay whole.
_LANDMARK_EVERY = 16


def remove(segment: Segment) -> bool:
    removed = False
    for path in (segment.path, segment.path + layout.CURSOR_SUFFIX):
        try:
            os.unlink(path)
            removed |= path == segment.path
        except FileNotFoundError:
            pass
    return removed


def claim_check(directory: str) -> bool:
    """Return True for about one of a directory's writers each minute, which then checks the cap."""
    stamp = os.path.join(directory, STAMP)
    try:
        if abs(time.time() - os.stat(stamp).st_mtime) < _CHECK_EVERY_S:
            return False
        os.utime(stamp)
    except FileNotFoundError:
        with contextlib.suppress(OSError):
            os.close(os.open(stamp, os.O_CREAT, 0o600))
    return True


def _priority(segment: Segment, is_newest: bool) -> float:
    if is_newest and segment.category.priority < Category.ERRORS.priority:
        # The newest segment has a dead rank's last lines and totals.
        return Category.EVENTS.priority + 0.5
    if segment.category is Category.METRICS and segment.number % _LANDMARK_EVERY == 0:
        return 0.5
    return segment.category.priority


def enforce_cap(directory: str, max_bytes: int) -> Container[Segment]:
    """Delete segments until the directory fits in `max_bytes`. Return those that remain."""
    sizes: dict[Segment, tuple[int, float]] = {}
    found = layout.streams(directory)
    for segments in found.values():
        for segment in segments:
            try:
                status = os.stat(segment.path)
            except OSError:
                continue
            sizes[segment] = (max(status.st_size, _BLOCK_BYTES), status.st_mtime)
    excess = sum(size for size, _ in sizes.values()) - max_bytes
    if excess <= 0:
        return sizes
    newest = {segments[-1] for segments in found.values()}
    alive = {name for name in {name for name, _ in found} if layout.writer_alive(directory, name)}
    # The newest segments of every category are protected, up to a sixteenth of the cap, because
    # even the last plain lines can explain a failure.
    category_bytes = dict.fromkeys(Category, 0)
    protected: set[Segment] = set()
    # Single values outlast what has been sent, so they get half of the cap, and go first beyond it.
    surplus: set[Segment] = set()
    for segment in sorted(sizes, key=lambda segment: -sizes[segment][1]):
        category_bytes[segment.category] += sizes[segment][0]
        if category_bytes[segment.category] <= max_bytes // 16:
            protected.add(segment)
        elif (
            segment.category is Category.VALUES and category_bytes[Category.VALUES] > max_bytes / 2
        ):
            surplus.add(segment)

    def eviction_order(segment: Segment) -> tuple[float, float, int]:
        size, written_at = sizes[segment]
        priority = _priority(segment, segment in newest)
        # A segment that was already sent is deleted sooner, unless it may explain a failure.
        is_sent = (
            priority <= Category.EVENTS.priority
            and layout.read_cursor(segment).acknowledged >= size
        )
        priority += 10 * (segment in protected) - 10 * (segment in surplus) - 5 * is_sent
        return priority, written_at, segment.number

    for segment in sorted(sizes, key=eviction_order):
        if excess <= 0:
            break
        if not (segment in newest and segment.writer in alive) and _evict(segment):
            excess -= sizes.pop(segment)[0]
    for gone in {name for name, _ in found} - alive - {segment.writer for segment in sizes}:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(layout.lock_path(directory, gone))
    return sizes


def _evict(segment: Segment) -> bool:
    """Delete a segment and count its unsent items. Return False if it is being sent right now."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(FileNotFoundError):
            cursor = stack.enter_context(open(segment.path + layout.CURSOR_SUFFIX, "r+b"))
            if not layout.try_lock(cursor.fileno()):
                return False
        sent = layout.read_cursor(segment).acknowledged
        with contextlib.suppress(FileNotFoundError), open(segment.path, "rb") as file:
            # Whichever process deletes the file counts its loss.
            if remove(segment) and segment.category not in (Category.INTERIM, Category.VALUES):
                unsent = sum(frame.items for frame in frames.scan(file.fileno(), sent))
                count_dropped(segment.category.signal, "journal_full", unsent)
    return True

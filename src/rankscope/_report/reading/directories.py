"""Finding the directories that hold journals."""

import os
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rankscope._base.errors import describe, warn_once
from rankscope._export.journal import layout
from rankscope._export.journal.layout import Streams

_MAX_DEPTH = 3
# Two changes within one tick of the file system's clock have the same time. So a listing is
# cached only if the directory's last change is this old.
_SETTLED_NS = 3 * 10**9


class NoJournal(Exception):
    pass


class _Listing(NamedTuple):
    changed_ns: int
    streams: Streams
    subdirectories: list[str]


class JournalFinder:
    """Searches some roots. On a later search it lists only the directories that have changed."""

    def __init__(self, roots: Sequence[str]) -> None:
        self._roots = roots
        self._listings: dict[str, _Listing] = {}

    def find(self) -> dict[str, Streams]:
        """Return the streams of each journal directory at or under the roots."""
        journals: dict[str, Streams] = {}
        for root in self._roots:
            if not os.path.isdir(root):
                raise NoJournal(f"{root} is not a directory")
            found = dict(self._walk(os.path.realpath(root), _MAX_DEPTH))
            if not found:
                raise NoJournal(
                    f"no journal in {root}: looked for *{layout.SEGMENT_SUFFIX} files there and "
                    f"{_MAX_DEPTH} levels below. `rankscope run` writes them under "
                    "./rankscope-runs, or under RANKSCOPE_DIR if that is set"
                )
            journals |= found
        return journals

    def _walk(self, directory: str, depth: int) -> Iterator[tuple[str, Streams]]:
        try:
            listing = self._list(directory)
        except OSError as error:
            warn_once(f"skipping {directory}: {describe(error)}")
            return
        if listing.streams:
            yield directory, listing.streams
        for path in listing.subdirectories if depth else ():
            yield from self._walk(path, depth - 1)

    def _list(self, directory: str) -> _Listing:
        changed_ns, cached = os.stat(directory).st_mtime_ns, self._listings.get(directory)
        if cached and cached.changed_ns == changed_ns:
            return cached
        is_settled = time.time_ns() - changed_ns > _SETTLED_NS
        others: list[str] = []
        listing = _Listing(changed_ns if is_settled else -1, layout.streams(directory, others), [])
        for path in sorted(others):
            if os.path.isdir(path):
                is_link = os.path.islink(path)
                listing.subdirectories.append(os.path.realpath(path) if is_link else path)
            elif listing.streams and not os.path.basename(path).startswith("."):
                warn_once(f"ignoring {path}, which is not part of a journal")
        self._listings[directory] = listing
        return listing

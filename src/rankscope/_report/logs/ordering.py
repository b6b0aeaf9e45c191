"""Merging the log streams of all of a run's processes, in order of time."""

import heapq
import itertools
from collections.abc import Iterator, Sequence
from operator import itemgetter

from rankscope._base.records import ERROR
from rankscope._export.journal.frames import Frame
from rankscope._export.journal.layout import Category, Segment
from rankscope._export.journal.reader import StreamReader
from rankscope._report.logs.entries import LogDecoder, LogEntry, LogFilter
from rankscope._report.reading.runs import Run

_READ_AHEAD_BYTES = 16 * 2**20
_MAX_READ_BYTES = 2**20
# An entry is held back in case an earlier one is still to be read. These bound the memory.
MAX_HELD, MAX_HELD_CHARACTERS = 50_000, 16 * 2**20
# A record may be written this long after its time, since a traceback is held until it is whole.
WRITTEN_WITHIN_S = 2.0


class MergedLog:
    """A run's entries by time. Each call of `read` goes on from where the last one stopped."""

    def __init__(self, wanted: LogFilter) -> None:
        self._wanted = wanted
        self._streams: dict[tuple[str, Category], tuple[StreamReader, LogDecoder]] = {}
        self._held: list[tuple[int, int, LogEntry]] = []
        self._characters, self._serial = 0, itertools.count()

    def read(self, run: Run) -> Iterator[LogEntry]:
        """Yield the new entries, except the last few seconds' priority, which `release` yields."""
        wants_lines = (self._wanted.level or 0) < ERROR
        found = {
            (writer, category): (segments, folder.first_attempt)
            for folder in run.folders
            for (writer, category), segments in folder.streams.items()
            if category.signal == "logs"
            and (wants_lines or category.priority >= Category.ERRORS.priority)
        }
        share = min(_READ_AHEAD_BYTES // max(len(found), 1), _MAX_READ_BYTES)
        streams = [self._frames(stream, *place, share) for stream, place in found.items()]
        for time_ns, frame, decoder in heapq.merge(*streams, key=itemgetter(0)):
            yield from self.release(time_ns / 1e9 - WRITTEN_WITHIN_S)
            for entry in decoder.entries(frame):
                heapq.heappush(self._held, (entry.time_ns, next(self._serial), entry))
                self._characters += len(entry.text)

    def _frames(
        self,
        stream: tuple[str, Category],
        segments: Sequence[Segment],
        first_attempt: int,
        share: int,
    ) -> Iterator[tuple[int, Frame, LogDecoder]]:
        if stream not in self._streams:
            self._streams[stream] = (
                StreamReader(),
                LogDecoder(stream[1], self._wanted, first_attempt),
            )
        reader, decoder = self._streams[stream]
        while frames := reader.read(segments, share):
            frames = list(filter(decoder.may_match, frames))
            yield from ((frame.time_ns, frame, decoder) for frame in frames)

    def release(self, until: float) -> Iterator[LogEntry]:
        held, until_ns = self._held, until * 1e9
        while held and (
            held[0][0] <= until_ns or len(held) > MAX_HELD or self._characters > MAX_HELD_CHARACTERS
        ):
            entry = heapq.heappop(held)[2]
            self._characters -= len(entry.text)
            yield entry

"""Many streams into one, by time."""

import heapq
import itertools
from collections.abc import Iterator, Sequence
from operator import itemgetter

from rankscope._base.records import ERROR
from rankscope._export.journal.frames import Frame
from rankscope._export.journal.layout import Category, Segment
from rankscope._export.journal.reader import StreamReader
from rankscope._report.logs.entries import Decoder, Entry, Filter
from rankscope._report.runs import Run

_READ_AHEAD_BYTES = 16 * 2**20
_MAX_READ_BYTES = 2**20
# Entries wait for others that belong before them, but only so many at a time.
MAX_HELD, MAX_HELD_CHARACTERS = 50_000, 16 * 2**20
# A record is written this soon after its time: a traceback is held until it is whole.
WRITTEN_WITHIN_S = 2.0


class Timeline:
    """A run's entries by time. Each call of `read` goes on from where the last one stopped."""

    def __init__(self, wanted: Filter) -> None:
        self._wanted = wanted
        self._streams: dict[tuple[str, Category], tuple[StreamReader, Decoder]] = {}
        self._held: list[tuple[int, int, Entry]] = []
        self._characters, self._serial = 0, itertools.count()

    def read(self, run: Run) -> Iterator[Entry]:
        """All that has been written, but for the last entries, which wait for `release`."""
        plain = (self._wanted.level or 0) < ERROR
        found = {
            (writer, category): segments
            for folder in run.folders
            for (writer, category), segments in folder.streams.items()
            if category.signal == "logs"
            and (plain or category.priority >= Category.ERRORS.priority)
        }
        share = min(_READ_AHEAD_BYTES // max(len(found), 1), _MAX_READ_BYTES)
        streams = [self._frames(stream, segments, share) for stream, segments in found.items()]
        for time_ns, frame, decoder in heapq.merge(*streams, key=itemgetter(0)):
            yield from self.release(time_ns / 1e9 - WRITTEN_WITHIN_S)
            for entry in decoder.entries(frame):
                heapq.heappush(self._held, (entry.time_ns, next(self._serial), entry))
                self._characters += len(entry.text)

    def _frames(
        self, stream: tuple[str, Category], segments: Sequence[Segment], share: int
    ) -> Iterator[tuple[int, Frame, Decoder]]:
        if stream not in self._streams:
            self._streams[stream] = (StreamReader(), Decoder(stream[1], self._wanted))
        follower, decoder = self._streams[stream]
        while frames := follower.read(segments, share):
            frames = list(filter(decoder.may_match, frames))
            yield from ((frame.time_ns, frame, decoder) for frame in frames)

    def release(self, until: float) -> Iterator[Entry]:
        held, until_ns = self._held, until * 1e9
        while held and (
            held[0][0] <= until_ns or len(held) > MAX_HELD or self._characters > MAX_HELD_CHARACTERS
        ):
            entry = heapq.heappop(held)[2]
            self._characters -= len(entry.text)
            yield entry

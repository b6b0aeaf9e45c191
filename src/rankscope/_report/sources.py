"""The processes behind a set of journal directories, and what each of them wrote."""

import gc
import math
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

from rankscope._base import names
from rankscope._base.records import Attributes
from rankscope._export.journal import layout, reader
from rankscope._export.journal.frames import Frame
from rankscope._export.journal.layout import Category, Segment
from rankscope._export.otlp.messages import item_lists, plain_attributes, plain_value

# A last snapshot of this size is whole in one frame, and is kept to save reading it again.
_SMALL_BYTES = 2**14


class Record(NamedTuple):
    time: float
    name: str
    severity: str
    body: str
    attributes: Attributes
    """The resource's, overlaid with the record's own."""
    trace_id: str


@contextmanager
def without_gc() -> Iterator[None]:
    """Reading a large job makes millions of objects and no cycles. Looking for some is slow."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _first_time(segment: Segment) -> float:
    return next((frame.time_ns / 1e9 for frame in reader.read_frames(segment)), 0.0)


class Process:
    """It reads little until asked, since a job may have ten thousand."""

    def __init__(
        self, directory: str, name: str, streams: dict[layout.Stream, list[Segment]]
    ) -> None:
        self.name, self.streams = name, streams
        self.alive = layout.writer_alive(directory, name)
        self.incomplete = layout.is_incomplete(directory, name)
        self.last_write_ns = 0
        self._has_newer_interim = False
        self._small_snapshot: Frame | None = None
        # A process may learn its rank, and the id that the job has agreed on, after it starts.
        newest = self._newest(Category.LIFECYCLE, Category.METRICS, Category.INTERIM)
        self.resource = newest or self._newest(*Category)

    def _newest(self, *categories: Category) -> Attributes:
        """The resource in the last frame of all these."""
        last = {
            category: frame
            for category in categories
            for _, frame in islice(reader.newest_first(self.segments(category)), 1)
        }
        times = {category: frame.time_ns for category, frame in last.items()}
        self.last_write_ns = max(times.values(), default=0)
        self._has_newer_interim = times.get(Category.INTERIM, 0) > times.get(Category.METRICS, 0)
        snapshot = last.get(self._snapshot_category)
        if snapshot and len(snapshot.payload) <= _SMALL_BYTES and not self.alive:
            self._small_snapshot = snapshot
        for category in sorted(last, key=times.__getitem__, reverse=True):
            for resource, _ in item_lists(category.signal, reader.decode(category, last[category])):
                return plain_attributes(resource.attributes)
        return {}

    @cached_property
    def first_write(self) -> float:
        times = (_first_time(segment) for kind in Category for segment in self.segments(kind)[:1])
        return min(filter(None, times), default=0.0)

    def segments(self, category: Category) -> list[Segment]:
        return self.streams.get((self.name, category), [])

    def frames(self, category: Category) -> Iterator[Frame]:
        for segment in self.segments(category):
            yield from reader.read_frames(segment)

    def size(self, category: Category) -> int:
        return sum(map(reader.size_of, self.segments(category)))

    @property
    def _snapshot_category(self) -> Category:
        return Category.INTERIM if self._has_newer_interim else Category.METRICS

    def last_snapshot(self) -> list[Frame]:
        """The frames of its newest metrics, exported or not."""
        if self._small_snapshot:
            return [self._small_snapshot]
        return [frame for _, frame in reader.last_snapshot(self.segments(self._snapshot_category))]

    def unexported(self) -> list[Frame]:
        return [frame for _, frame in reader.final_interim(self.streams, self.name)]

    def frames_before(self, category: Category, until: float) -> Iterator[Frame]:
        """Newest first."""
        segments = self.segments(category)
        if until < math.inf:
            segments = segments[: bisect_right(segments, until, key=_first_time)]
        return (f for _, f in reader.newest_first(segments) if f.time_ns / 1e9 <= until)

    def spaced_frames(self, category: Category, most_bytes: float) -> Iterator[Frame]:
        """All of them if they fit, and otherwise some from all along the stream."""
        sizes = [(segment, reader.size_of(segment)) for segment in self.segments(category)]
        stride = sum(size for _, size in sizes) / most_bytes
        if stride <= 1:
            yield from self.frames(category)
            return
        offset = 0.0
        for segment, size in sizes:
            while offset < size:
                if frame := next(reader.read_frames(segment, size - int(offset)), None):
                    yield frame
                offset = frame.start + stride * (frame.end - frame.start) if frame else size
            offset -= size

    @property
    def is_agent(self) -> bool:
        return self.resource.get(names.PROCESS_KIND) == "agent"

    @property
    def rank(self) -> int | None:
        return self.resource.get(names.RANK)

    @cached_property
    def supervised(self) -> set[int]:
        """The ranks that an agent has had, in any attempt."""
        category, name = Category.LIFECYCLE, names.ATTEMPT_START
        likely = (frame for frame in self.frames(category) if name.encode() in frame.payload)
        starts = (r for frame in likely for r in self.records(category, frame) if r.name == name)
        return {rank for start in starts for rank in start.attributes[names.RANKS]}

    def ranks(self) -> set[int | None]:
        return {*self.supervised} if self.is_agent else {self.rank}

    def records(self, category: Category, frame: Frame) -> Iterator[Record]:
        for _, messages in item_lists("logs", reader.decode(category, frame)):
            yield from map(self._record, messages)

    def _record(self, message: Any) -> Record:
        return Record(
            message.time_unix_nano / 1e9,
            message.event_name,
            message.severity_text,
            str(plain_value(message.body) or ""),
            self.resource | plain_attributes(message.attributes),
            message.trace_id.hex(),
        )

    def lifecycle(self) -> list[Record]:
        category = Category.LIFECYCLE
        return [
            record for frame in self.frames(category) for record in self.records(category, frame)
        ]

"""One process of a run, and what it wrote to its journal."""

import gc
import math
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import NamedTuple

from rankscope._base import names
from rankscope._base.records import Attributes
from rankscope._export.journal import layout, reader
from rankscope._export.journal.frames import Frame
from rankscope._export.journal.layout import Category, Segment, Streams
from rankscope._export.otlp.messages import plain_attributes, plain_value
from rankscope._report.reading import decoding

# A last snapshot up to this size fits in one frame. It is kept in memory, to save a second read.
_SMALL_BYTES = 2**14
# A process may learn its rank and its job's id after it starts. It writes these streams until it
# ends, so their last frames have its final identity.
_WRITTEN_LAST = (Category.LIFECYCLE, Category.INTERIM, Category.METRICS)
_SEARCH_ORDER = (*_WRITTEN_LAST, *(each for each in Category if each not in _WRITTEN_LAST))


class Record(NamedTuple):
    """A log record or an event."""

    time: float
    name: str
    severity: str
    body: str
    attributes: Attributes
    """The process's attributes, overlaid with the record's own."""
    trace_id: str


class Resource(NamedTuple):
    """Who a process is, from its OpenTelemetry resource."""

    attributes: Attributes
    job_id: str | None
    kind: str | None
    """`agent` for a supervisor, `worker`, `child`, or None if no launcher of ours started it."""
    host: str
    attempt: int
    rank: int | None
    world_size: int | None

    @staticmethod
    def of(attributes: Attributes) -> "Resource":
        return Resource(
            attributes,
            attributes.get(names.JOB_ID),
            attributes.get(names.PROCESS_KIND),
            attributes.get(names.HOST, ""),
            attributes.get(names.ATTEMPT, 0),
            attributes.get(names.RANK),
            attributes.get(names.WORLD_SIZE),
        )

    @property
    def is_readable(self) -> bool:
        return bool(self.attributes)

    @property
    def is_agent(self) -> bool:
        return self.kind == "agent"


@contextmanager
def without_gc() -> Iterator[None]:
    """Pause the garbage collector. Reading a large job makes millions of objects, and no cycles."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _first_time(segment: Segment) -> float:
    return next((frame.time_ns / 1e9 for frame in reader.read_frames(segment)), 0.0)


def _last_frames(
    streams: Streams, writer: str, categories: Iterable[Category]
) -> Iterator[tuple[Category, Frame]]:
    for category in categories:
        for _, frame in reader.newest_first(streams.get((writer, category), ())):
            yield category, frame
            break


def _first_resource(frames: Iterable[tuple[Category, Frame]]) -> Resource:
    return Resource.of(next(filter(None, (decoding.resource(*each) for each in frames)), {}))


def resource_of(streams: Streams, writer: str) -> Resource:
    """Identify a writer by reading one file, where `Process` reads three."""
    return _first_resource(_last_frames(streams, writer, _SEARCH_ORDER))


def first_write(streams: Streams, writer: str) -> float:
    """Return the time of the writer's first frame, or 0 if none can be read."""
    segments = (s for category in Category for s in streams.get((writer, category), ())[:1])
    return min(filter(None, map(_first_time, segments)), default=0.0)


def last_write(streams: Streams, writer: str) -> float:
    frames = _last_frames(streams, writer, Category)
    return max((frame.time_ns / 1e9 for _, frame in frames), default=0.0)


def records(category: Category, frame: Frame, identity: Attributes | None = None) -> list[Record]:
    """Decode a frame of logs. `identity` replaces the process's attributes in the frame."""
    return [
        Record(
            message.time_unix_nano / 1e9,
            message.event_name,
            message.severity_text,
            str(plain_value(message.body) or ""),
            (identity or written) | plain_attributes(message.attributes),
            message.trace_id.hex(),
        )
        for written, messages in decoding.logs(category, frame)
        for message in messages
    ]


class AttemptStart(NamedTuple):
    attempt: int
    host: str
    ranks: list[int]


def attempt_starts(lifecycle: Iterable[Frame]) -> Iterator[AttemptStart]:
    """Find the starts of attempts among a supervisor's events, decoding only likely frames."""
    for frame in lifecycle:
        if names.ATTEMPT_START.encode() in frame.payload:
            for record in records(Category.LIFECYCLE, frame):
                if record.name == names.ATTEMPT_START:
                    facts = record.attributes
                    host = facts.get(names.HOST, "")
                    yield AttemptStart(facts[names.ATTEMPT], host, facts[names.RANKS])


class Process:
    """It reads only its last frames until more is asked for, as a job may have ten thousand."""

    def __init__(self, directory: str, name: str, streams: Streams, first_attempt: int = 0) -> None:
        """Each launch counts its attempts from 0. `first_attempt` is what the job adds to that."""
        self.name, self.streams, self.first_attempt = name, streams, first_attempt
        self.alive = layout.writer_alive(directory, name)
        self.incomplete = layout.is_incomplete(directory, name)
        last = dict(_last_frames(streams, name, _WRITTEN_LAST))
        last = last or dict(_last_frames(streams, name, Category))
        times = {category: frame.time_ns for category, frame in last.items()}
        self.last_write_ns = max(times.values(), default=0)
        resource = _first_resource(sorted(last.items(), key=lambda each: -each[1].time_ns))
        resource = resource if resource.is_readable else resource_of(streams, name)
        self.resource = resource._replace(attempt=resource.attempt + first_attempt)
        self.rank, self.is_agent = self.resource.rank, self.resource.is_agent
        has_newer_interim = times.get(Category.INTERIM, 0) > times.get(Category.METRICS, 0)
        self._snapshot_category = Category.INTERIM if has_newer_interim else Category.METRICS
        snapshot = last.get(self._snapshot_category)
        is_small = snapshot is not None and len(snapshot.payload) <= _SMALL_BYTES
        self._small_snapshot = snapshot if is_small and not self.alive else None

    @property
    def first_write(self) -> float:
        return first_write(self.streams, self.name)

    @cached_property
    def ranks(self) -> frozenset[int | None]:
        """The process's own rank, or those that a supervisor has had in any attempt."""
        if not self.is_agent:
            return frozenset([self.rank])
        starts = attempt_starts(self.frames(Category.LIFECYCLE))
        return frozenset(rank for start in starts for rank in start.ranks)

    def segments(self, category: Category) -> list[Segment]:
        return self.streams.get((self.name, category), [])

    def size(self, category: Category) -> int:
        return sum(map(reader.size_of, self.segments(category)))

    def frames(self, category: Category) -> Iterator[Frame]:
        for segment in self.segments(category):
            yield from reader.read_frames(segment)

    def frames_before(self, category: Category, until: float) -> Iterator[Frame]:
        """Yield the frames written up to the time `until`, the newest first."""
        segments = self.segments(category)
        if until < math.inf:
            segments = segments[: bisect_right(segments, until, key=_first_time)]
        return (f for _, f in reader.newest_first(segments) if f.time_ns / 1e9 <= until)

    def spaced_frames(self, category: Category, most_bytes: float) -> Iterator[Frame]:
        """Yield all frames if they fit in `most_bytes`, and otherwise an evenly spaced sample."""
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

    def last_snapshot(self, category: Category | None = None) -> list[Frame]:
        """Return the frames of the newest metrics: in one stream, or else exported or not."""
        if self._small_snapshot and not category:
            return [self._small_snapshot]
        segments = self.segments(category or self._snapshot_category)
        return [frame for _, frame in reader.last_snapshot(segments)]

    def all_exports(self) -> Iterator[Frame]:
        """Yield every export of metrics, and then the interim snapshot after the last, if any."""
        yield from self.frames(Category.METRICS)
        yield from (frame for _, frame in reader.final_interim(self.streams, self.name))

    def lifecycle(self) -> list[Record]:
        category, identity = Category.LIFECYCLE, self.resource.attributes
        found = [r for frame in self.frames(category) for r in records(category, frame, identity)]
        for facts in (each.attributes for each in found if self.first_attempt):
            if names.ATTEMPT in facts:
                facts[names.ATTEMPT] += self.first_attempt
        return found

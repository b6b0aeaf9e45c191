"""The processes behind a set of journal directories, and what each of them wrote."""

import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from rankscope._base import names
from rankscope._base.records import Attributes
from rankscope._export.journal import layout, reader
from rankscope._export.journal.frames import Frame
from rankscope._export.journal.layout import Category, Segment
from rankscope._export.otlp.messages import item_lists, plain_attributes, plain_value


class Record(NamedTuple):
    time: float
    name: str
    severity: str
    body: str
    attributes: Attributes
    """The resource's, overlaid with the record's own."""
    trace_id: str


class Process:
    def __init__(
        self, directory: str, name: str, streams: dict[layout.Stream, list[Segment]]
    ) -> None:
        self.name, self.streams = name, streams
        self.alive = layout.writer_alive(directory, name)
        self.incomplete = layout.is_incomplete(directory, name)
        self.last_write = 0.0
        self.resource: Attributes = {}
        for category in Category:
            for segment in self.segments(category)[-1:]:
                if (descriptor := reader.open_segment(segment)) is not None:
                    os.close(descriptor)
                if names.JOB_ID not in self.resource:
                    self._identify(segment)
        self._read_latest_resource()

    def _read_latest_resource(self) -> None:
        """A process may learn its rank, and the id that the job has agreed on, after it starts."""
        if self.is_agent:
            frames = [(Category.LIFECYCLE, frame) for frame in self.frames(Category.LIFECYCLE)][-1:]
        else:
            kinds = (Category.INTERIM, Category.METRICS)
            frames = [(k, f) for k in kinds for _, f in reader.last_snapshot(self.segments(k))[:1]]
        for category, frame in sorted(frames, key=lambda each: each[1].time_ns)[-1:]:
            for resource, _ in item_lists(category.signal, reader.decode(category, frame)):
                self.resource = plain_attributes(resource.attributes)

    def _identify(self, segment: Segment) -> None:
        for frame in reader.read_frames(segment):
            request = reader.decode(segment.category, frame)
            for resource, _ in item_lists(segment.category.signal, request):
                self.resource = plain_attributes(resource.attributes)
            self.last_write = max(self.last_write, frame.time_ns / 1e9)
            if names.JOB_ID in self.resource:  # An agent may learn it only at its rendezvous.
                return

    def segments(self, category: Category) -> list[Segment]:
        return self.streams.get((self.name, category), [])

    def frames(self, category: Category) -> Iterator[Frame]:
        for segment in self.segments(category):
            yield from reader.read_frames(segment)

    @property
    def is_agent(self) -> bool:
        return self.resource.get(names.PROCESS_KIND) == "agent"

    @property
    def rank(self) -> int | None:
        return self.resource.get(names.RANK)

    def records(self, category: Category, frame: Frame) -> Iterator[Record]:
        for _, messages in item_lists("logs", reader.decode(category, frame)):
            for message in messages:
                yield self._record(message)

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


def find_jobs(roots: Sequence[str]) -> dict[str | None, list[Process]]:
    """Processes by job id, the newest job last. None holds nodes that have yet to learn theirs."""
    processes = []
    for directory in reader.find_directories(roots):
        streams = layout.streams(directory)
        for name in sorted({name for name, _ in streams}):
            processes.append(Process(directory, name, streams))
    jobs: dict[str | None, list[Process]] = {}
    seen: set[str] = set()
    for process in sorted(processes, key=lambda process: process.last_write):
        if process.resource and process.name not in seen:  # A copy may be among the roots.
            seen.add(process.name)
            jobs.setdefault(process.resource.get(names.JOB_ID), []).append(process)
    # `rankscope exec` leaves a few lines of its own where it hands over to a torchrun agent.
    told = {
        job_id: found
        for job_id, found in jobs.items()
        if any(not p.is_agent or p.alive or p.segments(Category.LIFECYCLE) for p in found)
    }
    return told or jobs

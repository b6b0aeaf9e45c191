"""The runs under a folder: which files are whose, found by reading little."""

import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from rankscope._base import names
from rankscope._base.errors import warn_once
from rankscope._base.records import Attributes
from rankscope._export.journal import layout, reader
from rankscope._export.journal.frames import NewerFormat
from rankscope._export.journal.layout import Category, Segment, Streams
from rankscope._export.otlp.messages import item_lists, plain_attributes
from rankscope._report import reruns
from rankscope._report.report import Report, build_report
from rankscope._report.reruns import Life, Member
from rankscope._report.sources import Process, without_gc

# A process may learn its rank, and its job's id, after it starts. These are written to the end.
_LATEST = (Category.LIFECYCLE, Category.INTERIM, Category.METRICS)
_SEARCHED = (*_LATEST, *(category for category in Category if category not in _LATEST))


def resource_of(streams: Streams, writer: str) -> Attributes:
    """Empty if nothing that it wrote can be read."""
    for category in _SEARCHED:
        for _, frame in reader.newest_first(streams.get((writer, category), ())):
            for resource, _ in item_lists(category.signal, reader.decode(category, frame)):
                return plain_attributes(resource.attributes)
    return {}


def _first_write(streams: Streams, writer: str) -> float:
    segments = (s for category in Category for s in streams.get((writer, category), ())[:1])
    first = filter(None, (next(reader.read_frames(segment), None) for segment in segments))
    return min((frame.time_ns / 1e9 for frame in first), default=0.0)


def _last_write(streams: Iterable[Sequence[Segment]]) -> float:
    last = filter(None, (next(reader.newest_first(segments), None) for segments in streams))
    return max((frame.time_ns / 1e9 for _, frame in last), default=0.0)


class Folder(NamedTuple):
    """What one run has in one directory."""

    path: str
    streams: Streams
    agents: Sequence[str]
    """The writers that supervise. With none, the library was used alone."""
    members: Mapping[str, Member] = {}
    """By writer, where none supervises."""

    @property
    def writers(self) -> list[str]:
        return sorted({writer for writer, _ in self.streams})

    def of(self, writers: set[str]) -> "Folder":
        streams = {stream: found for stream, found in self.streams.items() if stream[0] in writers}
        return Folder(self.path, streams, ())


@dataclass
class Run:
    job_id: str | None
    started_at: float
    """0 if none of its records can be read."""
    folders: list[Folder] = field(default_factory=list)
    is_stub: bool = False
    """Only the few lines that `rankscope exec` leaves where it hands over to a torchrun agent."""

    @property
    def name(self) -> str:
        return self.job_id or os.path.basename(self.folders[0].path)

    @property
    def directories(self) -> list[str]:
        return list(dict.fromkeys(folder.path for folder in self.folders))

    @property
    def is_watched(self) -> bool:
        return any(folder.agents for folder in self.folders)

    def segments(self) -> Iterator[Segment]:
        return (s for folder in self.folders for found in folder.streams.values() for s in found)

    def last_record_at(self) -> float:
        return _last_write(found for folder in self.folders for found in folder.streams.values())

    def is_alive(self) -> bool:
        return any(
            layout.writer_alive(folder.path, writer)
            for folder in self.folders
            for writer in (*folder.agents, *folder.writers)
        )

    @without_gc()
    def processes(self, workers: bool = True) -> list[Process]:
        found = {
            writer: Process(folder.path, writer, folder.streams)
            for folder in self.folders
            for writer in (folder.writers if workers else folder.agents)
        }
        return [process for process in found.values() if process.resource]

    def outline(self) -> Report | None:
        """The report, as far as the supervisors' records give it: its verdict and findings."""
        processes = self.processes(workers=not self.is_watched)
        return build_report(self.job_id, processes) if processes else None


def _runs_in(path: str, streams: Streams) -> list[Run]:
    told = {w: resource_of(streams, w) for w, kind in streams if kind is Category.LIFECYCLE}
    agents = [w for w, resource in told.items() if resource.get(names.PROCESS_KIND) == "agent"]
    if len(job_ids := {told[agent].get(names.JOB_ID) for agent in agents}) == 1:
        # A supervisor has a directory to itself, so its workers need not be read.
        started_at = min(_first_write(streams, agent) for agent in agents)
        return [Run(job_ids.pop(), started_at, [Folder(path, streams, agents)])]
    writers = {writer for writer, _ in streams}
    resources = {writer: told.get(writer) or resource_of(streams, writer) for writer in writers}
    shares: dict[str | None, Streams] = {}
    named = {resource.get(names.JOB_ID) for resource in resources.values()} - {None}
    only = named.pop() if len(named) == 1 else None  # It also gets what cannot be read.
    for stream, segments in streams.items():
        resource = resources[stream[0]]
        shares.setdefault(resource.get(names.JOB_ID) if resource else only, {})[stream] = segments
    found = []
    for job_id, share in shares.items():
        own = {writer for writer, _ in share}
        members = {writer: Member.of(resources[writer]) for writer in own if resources[writer]}
        folder = Folder(path, share, [agent for agent in agents if agent in own], members)
        started_at = min(filter(None, (_first_write(share, writer) for writer in own)), default=0)
        is_stub = not folder.agents and all(
            resources[writer].get(names.PROCESS_KIND) == "agent"
            and not layout.writer_alive(path, writer)
            for writer in own
        )
        found.append(Run(job_id, started_at, [folder], is_stub))
    return found


def _join(parts: Iterable[Run]) -> list[Run]:
    runs: dict[str, Run] = {}
    for part in parts:
        key = part.job_id or part.folders[0].path
        run = runs.setdefault(key, Run(part.job_id, part.started_at, [], part.is_stub))
        run.folders += part.folders
        run.started_at = min(run.started_at, part.started_at)
        run.is_stub &= part.is_stub
    return list(runs.values())


class Runs:
    """Those under some roots. Asked again, it lists only the directories that have changed."""

    def __init__(self, roots: Sequence[str]) -> None:
        self._roots, self._listings = roots, reader.Listings()
        self._parts: dict[str, tuple[Streams, list[Run]]] = {}
        self._lives: dict[str, Life] = {}

    def find(self) -> list[Run]:
        """The newest last. A node that has yet to learn its job's id is a run of its own."""
        before, self._parts, refused = self._parts, {}, None
        for path, streams in reader.find_journals(self._roots, self._listings).items():
            listed, parts = before.get(path, (None, []))
            try:
                if listed is not streams or not all(part.job_id for part in parts):
                    parts = _runs_in(path, streams)
                self._parts[path] = (streams, parts)
            except NewerFormat as error:  # One such run must not hide the others.
                refused = error
        if refused and not self._parts:
            raise refused
        if refused:
            warn_once(f"leaving out a run: {refused}", key="newer format")
        jobs = _join(part for _, parts in self._parts.values() for part in parts)
        runs = (run for job in jobs for run in self._runs_of(job))
        return sorted(runs, key=lambda run: run.started_at)

    def _runs_of(self, job: Run) -> list[Run]:
        """The newest keeps the job's id. An earlier one adds the end of its first writer's name."""
        if job.is_watched or job.is_stub or not job.job_id:
            return [job]
        places = {writer: folder for folder in job.folders for writer in folder.members}
        members = {writer: folder.members[writer] for writer, folder in places.items()}
        *earlier, last = reruns.split(members, lambda writer: self._life(places[writer], writer))
        if not earlier:
            return [job]
        ids = [f"{job.job_id}~{writers[0].rpartition('_')[2]}" for writers in earlier]
        runs = []
        for job_id, writers in zip([*ids, job.job_id], [*earlier, last], strict=True):
            folders = (folder.of(set(writers)) for folder in job.folders)
            started_at = min(self._lives[writer].first_write for writer in writers)
            runs.append(Run(job_id, started_at, [each for each in folders if each.streams]))
        return runs

    def _life(self, folder: Folder, writer: str) -> Life:
        if writer not in self._lives or self._lives[writer].last_write == math.inf:
            own = (folder.streams.get((writer, category), ()) for category in Category)
            until = math.inf if layout.writer_alive(folder.path, writer) else _last_write(own)
            self._lives[writer] = Life(_first_write(folder.streams, writer), until)
        return self._lives[writer]

    def update(self, run: Run) -> Run:
        """It is known by its writers, since its id may be agreed on only after they start."""
        writers = {writer for folder in run.folders for writer in folder.agents or folder.writers}
        same = [
            each
            for each in self.find()
            if (each.job_id and each.job_id == run.job_id and each.is_watched)
            or any(writers.intersection(f.agents or f.writers) for f in each.folders)
        ]
        if not same:
            raise reader.NoJournal(f"the journal of job {run.name} has been removed")
        return newest(same)


def newest(runs: Sequence[Run]) -> Run:
    """Nodes that wait for a rendezvous belong to the job that is running."""
    told = [run for run in runs if not run.is_stub] or runs
    named = [run for run in told if run.job_id]
    waiting = [run for run in told if not run.job_id and run.started_at and run.is_alive()]
    if not waiting:
        return (named or told)[-1]
    parts = [*(run for run in named[-1:] if run.is_alive()), *waiting]
    folders = [folder for run in parts for folder in run.folders]
    return Run(parts[0].job_id, parts[0].started_at, folders)


class Usage(NamedTuple):
    size: int
    last_write: float


def usage(run: Run) -> Usage:
    size, last_write = 0, 0.0
    for segment in run.segments():
        with suppress(OSError):
            status = os.stat(segment.path)
            size, last_write = size + status.st_size, max(last_write, status.st_mtime)
    return Usage(size, last_write)

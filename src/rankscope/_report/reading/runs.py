"""Grouping the journals under some roots into runs, reading as little of them as possible."""

import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import NamedTuple

from rankscope._base import names
from rankscope._base.errors import warn_once
from rankscope._export.journal import layout, reader
from rankscope._export.journal.frames import NewerFormat
from rankscope._export.journal.layout import Category, Segment, Streams
from rankscope._report.reading import launches, reruns
from rankscope._report.reading.directories import JournalFinder, NoJournal
from rankscope._report.reading.launches import Launch, Origin, World
from rankscope._report.reading.processes import (
    Process,
    attempt_starts,
    first_write,
    last_write,
    resource_of,
    without_gc,
)
from rankscope._report.reading.reruns import Lifetime, RankHolder

_NODES_SEARCHED = 4


class RunFolder(NamedTuple):
    """The files that one run has in one directory. Each process is known by its writer's name."""

    path: str
    streams: Streams
    agents: Sequence[str]
    """The supervisors. There are none if the library was used without a launcher of ours."""
    holders: Mapping[str, RankHolder] = {}
    """By writer, where there is no supervisor."""
    first_attempt: int = 0
    """How many attempts the job had made before the launch that wrote here."""

    @property
    def writers(self) -> list[str]:
        return sorted({writer for writer, _ in self.streams})

    def only(self, writers: set[str]) -> "RunFolder":
        streams = {stream: found for stream, found in self.streams.items() if stream[0] in writers}
        return RunFolder(self.path, streams, ())


class DiskUsage(NamedTuple):
    size: int
    modified_at: float


@dataclass
class Run:
    """One run of a job, over all of its nodes and attempts."""

    job_id: str | None
    started_at: float
    """0 if none of its records can be read."""
    folders: list[RunFolder] = field(default_factory=list)
    is_stub: bool = False
    """It has only the few lines that `rankscope exec` writes before a torchrun agent takes over."""
    origin: Origin = field(default_factory=Origin)
    launch_ids: Sequence[str] = ()
    """If it has been joined from several launches, the job id that each of them recorded."""
    beside: Sequence["Run"] = ()
    """The job's other worlds. Each has a role, and ranks and attempts of its own."""

    @property
    def worlds(self) -> list["Run"]:
        return [replace(self, beside=()), *self.beside]

    @property
    def all_folders(self) -> list[RunFolder]:
        return [folder for world in (self, *self.beside) for folder in world.folders]

    @property
    def ids(self) -> set[str]:
        """Every id by which a user may ask for it."""
        own = {self.job_id or "", self.origin.name, self.origin.scheduler_id, *self.launch_ids}
        return own.union(*(world.ids for world in self.beside)) - {""}

    @property
    def name(self) -> str:
        return self.job_id or os.path.basename(self.folders[0].path)

    @property
    def directories(self) -> list[str]:
        return list(dict.fromkeys(folder.path for folder in self.all_folders))

    @property
    def latest_start(self) -> float:
        """A job that has just been requeued is newer than one that began while it waited."""
        if len(self.launch_ids) < 2:
            return self.started_at
        last = self.folders[-1]
        return max([self.started_at, *(first_write(last.streams, w) for w in last.agents)])

    @property
    def is_watched(self) -> bool:
        return any(folder.agents for folder in self.folders)

    def segments(self) -> Iterator[Segment]:
        return (s for each in self.all_folders for found in each.streams.values() for s in found)

    def last_record_at(self) -> float:
        return max((last_write(f.streams, w) for f in self.folders for w in f.writers), default=0.0)

    def disk_usage(self) -> DiskUsage:
        size, modified_at = 0, 0.0
        for segment in self.segments():
            with suppress(OSError):
                status = os.stat(segment.path)
                size, modified_at = size + status.st_size, max(modified_at, status.st_mtime)
        return DiskUsage(size, modified_at)

    def is_alive(self) -> bool:
        return any(
            layout.writer_alive(folder.path, writer)
            for folder in self.all_folders
            for writer in (*folder.agents, *folder.writers)
        )

    @without_gc()
    def processes(self, workers: bool = True) -> list[Process]:
        """Return all readable processes, or without `workers` only the supervisors."""
        found = {
            writer: Process(folder.path, writer, folder.streams, folder.first_attempt)
            for folder in self.folders
            for writer in (folder.writers if workers else folder.agents)
        }
        return [process for process in found.values() if process.resource.is_readable]


def _runs_in(path: str, streams: Streams) -> list[Run]:
    """Return one directory's part of each job that wrote to it."""
    known = {w: resource_of(streams, w) for w, kind in streams if kind is Category.LIFECYCLE}
    agents = [writer for writer, resource in known.items() if resource.is_agent]
    if len(job_ids := {known[agent].job_id for agent in agents}) == 1:
        # A supervisor has a directory to itself, so its workers need not be read.
        started_at = min(first_write(streams, agent) for agent in agents)
        folder, origin = RunFolder(path, streams, agents), Origin.of(known[agents[0]].attributes)
        return [Run(job_ids.pop(), started_at, [folder], origin=origin)]
    writers = {writer for writer, _ in streams}
    resources = {writer: known.get(writer) or resource_of(streams, writer) for writer in writers}
    named = {resource.job_id for resource in resources.values()} - {None}
    only_job = named.pop() if len(named) == 1 else None  # It also gets the unreadable writers.
    shares: dict[str | None, Streams] = {}
    for stream, segments in streams.items():
        resource = resources[stream[0]]
        job_id = resource.job_id if resource.is_readable else only_job
        shares.setdefault(job_id, {})[stream] = segments
    found = []
    for job_id, share in shares.items():
        own = {writer for writer, _ in share}
        holders = {w: RankHolder.of(resources[w]) for w in own if resources[w].is_readable}
        folder = RunFolder(path, share, [agent for agent in agents if agent in own], holders)
        started_at = min(filter(None, (first_write(share, writer) for writer in own)), default=0)
        is_stub = not folder.agents and all(
            resources[writer].is_agent and not layout.writer_alive(path, writer) for writer in own
        )
        origin = Origin.of(resources[folder.agents[0]].attributes if folder.agents else {})
        found.append(Run(job_id, started_at, [folder], is_stub, origin))
    return found


def _join_nodes(parts: Iterable[Run]) -> list[Run]:
    runs: dict[str, Run] = {}
    for part in parts:
        key = part.job_id or part.folders[0].path
        run = runs.setdefault(key, Run(part.job_id, part.started_at, [], part.is_stub))
        run.folders += part.folders
        run.started_at = min(run.started_at, part.started_at)
        run.is_stub &= part.is_stub
        run.origin = max(
            run.origin, part.origin
        )  # Nodes may differ in role, and start in any order.
    return list(runs.values())


def _launch(run: Run) -> Launch:
    agents = run.processes(workers=False)
    starts = (attempt_starts(agent.frames(Category.LIFECYCLE)) for agent in agents)
    attempts = max((start.attempt + 1 for each in starts for start in each), default=0)
    commands = (r.attributes.get(names.COMMAND) for agent in agents[:1] for r in agent.lifecycle())
    # A worker records its versions at its optimizer's first step.
    frames = (
        frame
        for folder in run.folders[:_NODES_SEARCHED]
        for (writer, category), segments in folder.streams.items()
        if category is Category.LIFECYCLE and writer not in folder.agents
        for frame in reader.read_frames(segments[0])
    )
    return Launch(
        run.name,
        run.origin,
        run.started_at,
        math.inf if any(agent.alive for agent in agents) else run.last_record_at(),
        next(filter(None, commands), ""),
        attempts,
        any(names.WORKER_VERSIONS.encode() in frame.payload for frame in frames),
    )


def _world(launched: World, runs: Mapping[str, Run]) -> Run:
    ids = [launch.job_id for launch in launched]
    firsts = accumulate((launch.attempts for launch in launched), initial=0)
    folders = [
        folder._replace(first_attempt=first)
        for job_id, first in zip(ids, firsts, strict=False)
        for folder in runs[job_id].folders
    ]
    return replace(runs[ids[0]], folders=folders, launch_ids=ids)


class RunFinder:
    """Finds the runs under some roots. Asked again, it reads only the directories that changed."""

    def __init__(self, roots: Sequence[str]) -> None:
        self._journals = JournalFinder(roots)
        self._parts: dict[str, tuple[Streams, list[Run]]] = {}
        self._lifetimes: dict[str, Lifetime] = {}
        self._launches: dict[tuple[str, int], Launch] = {}

    def find(self) -> list[Run]:
        """Return the runs, oldest first. A node with no job id yet is a run of its own."""
        before, self._parts, refused = self._parts, {}, None
        for path, streams in self._journals.find().items():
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
        jobs = _join_nodes(part for _, parts in self._parts.values() for part in parts)
        by_job: dict[str, list[Run]] = {}
        for run in (run for job in jobs for run in self._split_reruns(job)):
            by_job.setdefault(run.origin.job if run.job_id else "", []).append(run)
        runs = by_job.pop("", []) + [run for each in by_job.values() for run in self._joined(each)]
        return sorted(runs, key=lambda run: run.latest_start)

    def _joined(self, runs: Sequence[Run]) -> list[Run]:
        """Join the launches of one scheduler's job, or of one id that the user gave."""
        origin = runs[0].origin
        if len(runs) == 1:
            return [
                replace(runs[0], job_id=origin.name or runs[0].job_id, launch_ids=[runs[0].name])
            ]
        by_id, found = {run.name: run for run in runs}, []
        for worlds in launches.jobs(map(self._launch_of, runs)):
            first, *others = (_world(world, by_id) for world in worlds)
            found.append(replace(first, beside=others))
        # If the scheduler's job holds several runs, its id goes to the one with the most launches.
        main = max(found, key=lambda run: (len(run.ids), run.started_at))
        if origin.name or main.beside or len(main.launch_ids) > 1:
            for world in (main, *main.beside):
                world.job_id = origin.job
        return found

    def _launch_of(self, run: Run) -> Launch:
        key = run.name, len(run.folders)
        if key not in self._launches or self._launches[key].ended_at == math.inf:
            self._launches[key] = _launch(run)
        return self._launches[key]

    def _split_reruns(self, job: Run) -> list[Run]:
        """The newest run keeps the job's id. Earlier ones get a suffix from a writer's name."""
        if job.is_watched or job.is_stub or not job.job_id:
            return [job]
        places = {writer: folder for folder in job.folders for writer in folder.holders}
        holders = {writer: folder.holders[writer] for writer, folder in places.items()}
        *earlier, last = reruns.split(holders, lambda each: self._lifetime(places[each], each))
        if not earlier:
            return [job]
        ids = [f"{job.job_id}~{writers[0].rpartition('_')[2]}" for writers in earlier]
        runs = []
        for job_id, writers in zip([*ids, job.job_id], [*earlier, last], strict=True):
            folders = (folder.only(set(writers)) for folder in job.folders)
            started_at = min(self._lifetimes[writer].first_write for writer in writers)
            runs.append(Run(job_id, started_at, [each for each in folders if each.streams]))
        return runs

    def _lifetime(self, folder: RunFolder, writer: str) -> Lifetime:
        if writer not in self._lifetimes or self._lifetimes[writer].last_write == math.inf:
            is_alive = layout.writer_alive(folder.path, writer)
            until = math.inf if is_alive else last_write(folder.streams, writer)
            self._lifetimes[writer] = Lifetime(first_write(folder.streams, writer), until)
        return self._lifetimes[writer]

    def update(self, run: Run) -> Run:
        """Find a run again. It is matched by its writers too, as it may have had no id before."""
        writers = {writer for folder in run.folders for writer in folder.agents or folder.writers}
        same = [
            each
            for each in self.find()
            if (each.job_id and each.job_id == run.job_id and each.is_watched)
            or any(writers.intersection(f.agents or f.writers) for f in each.all_folders)
        ]
        if not same:
            raise NoJournal(f"the journal of job {run.name} has been removed")
        return newest(same)


def newest(runs: Sequence[Run]) -> Run:
    """Return the newest run. Nodes that wait in a rendezvous are joined to the running job."""
    real = [run for run in runs if not run.is_stub] or runs
    named = [run for run in real if run.job_id]
    waiting = [run for run in real if not run.job_id and run.started_at and run.is_alive()]
    if not waiting:
        return (named or real)[-1]
    parts = [*(run for run in named[-1:] if run.is_alive()), *waiting]
    folders = [folder for run in parts for folder in run.folders]
    return replace(parts[0], folders=folders)

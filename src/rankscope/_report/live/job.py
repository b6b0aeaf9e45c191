"""Keeping up with a running job's journals. One update costs about the same at any size of job."""

import time
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby, islice
from operator import attrgetter
from typing import TypeVar

from rankscope._base import names
from rankscope._diagnosis.goodput import WallTime
from rankscope._export.journal import layout, reader
from rankscope._export.journal.layout import Category
from rankscope._report.reading.launches import Origin
from rankscope._report.reading.moments import RecentMoments
from rankscope._report.reading.processes import Resource, attempt_starts, resource_of
from rankscope._report.reading.runs import Run, RunFolder
from rankscope._report.report import Report, build_report, outline

T = TypeVar("T")

# Besides the ranks on the screen, each update reads this many others, round robin.
_NODES_AT_ONCE, _WORKERS_AT_ONCE = 250, 256
# While no new event comes, working out the verdict again may take this share of the time.
_VERDICT_LOAD = 0.01


class LiveNode:
    """One supervisor: its last attempt, and its gauges."""

    def __init__(self, folder: RunFolder, writer: str) -> None:
        self.folder, self.gauges = folder, RecentMoments(writer)
        self.host, self.attempt, self.alive = "", -1, False
        """Its launch's own number for the attempt."""
        self.ranks: list[int] = []
        self._writer, self._events = writer, reader.StreamReader()

    def read_events(self) -> bool:
        """Return whether the supervisor has written an event, or ended, since the last call."""
        was_alive, self.alive = self.alive, layout.writer_alive(self.folder.path, self._writer)
        segments, has_news = self.folder.streams.get((self._writer, Category.LIFECYCLE), ()), False
        while frames := self._events.read(segments, 2**20):
            has_news = True
            for start in attempt_starts(frames):
                self.attempt, self.host, self.ranks = start.attempt, start.host, start.ranks
        return has_news or was_alive != self.alive

    @property
    def attempt_in_job(self) -> int:
        return self.attempt + self.folder.first_attempt

    def gauge(self, name: str, subject: str | int | None = None) -> float | None:
        return self.gauges.now.value(name, subject)


class LiveWorker:
    def __init__(self, path: str, writer: str, resource: Resource) -> None:
        self.path, self.writer, self.host = path, writer, resource.host
        self.role = Origin.of(resource.attributes).role
        self.moments = RecentMoments(writer)

    def is_alive(self) -> bool:
        return layout.writer_alive(self.path, self.writer)


def _round_robin(waiting: deque[T], everyone: Iterable[T], most: int) -> Iterator[T]:
    if not waiting:
        waiting.extend(everyone)
    return (waiting.popleft() for _ in range(min(most, len(waiting))))


class LiveJob:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.report: Report | None = None
        self.attempt = 0
        self.nodes: dict[int, LiveNode] = {}
        """The node of each rank, in the last attempt."""
        self._all_nodes: dict[str, LiveNode] = {}
        self._workers: dict[tuple[int, int], LiveWorker] = {}
        """By attempt and rank."""
        self._folders: dict[str, RunFolder] = {}
        self._known_writers: set[str] = set()
        self._searched: set[str] = set()
        self._node_turns: deque[LiveNode] = deque()
        self._rank_turns: deque[int] = deque()
        self._verdict_due = self._account_due = 0.0
        self._whole_time: WallTime | None = None

    @property
    def is_running(self) -> bool:
        return self.report.status == "running" if self.report else self.run.is_alive()

    @property
    def is_hung(self) -> bool:
        return self.is_running and 0 in self.nodes and bool(self.nodes[0].gauge(names.JOB_HUNG))

    @property
    def ranks(self) -> list[int]:
        return sorted(self.nodes or (r for attempt, r in self._workers if attempt == self.attempt))

    @property
    def wall_time(self) -> WallTime | None:
        """The leader's gauges cover only its own launch, so a requeued job's is worked out here."""
        if len(self.run.launch_ids) > 1:
            if time.monotonic() >= self._account_due:
                began, launches = (
                    time.process_time(),
                    groupby(self.run.folders, attrgetter("first_attempt")),
                )
                some = [folder for _, folders in launches for folder in islice(folders, 2)]
                self._whole_time = build_report(
                    None, replace(self.run, folders=some).processes()
                ).time
                self._account_due = time.monotonic() + (time.process_time() - began) / _VERDICT_LOAD
            return self._whole_time
        if not (leader := self.nodes.get(0)):
            return None
        spent = {name: leader.gauge(names.JOB_TIME, name) or 0.0 for name in names.TIME_CATEGORIES}
        return WallTime(sum(spent.values()), leader.gauge(names.JOB_GOODPUT), spent)

    def worker(self, rank: int) -> LiveWorker | None:
        return self._workers.get((self.attempt, rank))

    def update(self, run: Run) -> None:
        self.run, self._searched = run, set()
        self._folders = {folder.path: folder for folder in run.folders}
        for folder in run.folders:
            for writer in folder.agents:
                if writer not in self._all_nodes:
                    self._all_nodes[writer] = LiveNode(folder, writer)
                self._all_nodes[writer].folder = folder
            if not folder.agents:
                self._find_workers(folder)
        nodes = list(self._all_nodes.values())
        with_news = {node for node in nodes if node.read_events()}
        if with_news or time.monotonic() >= self._verdict_due:
            began = time.process_time()
            self.report = outline(run)
            self._verdict_due = time.monotonic() + (time.process_time() - began) / _VERDICT_LOAD
        attempts = [node.attempt_in_job for node in nodes] or [
            attempt for attempt, _ in self._workers
        ]
        self.attempt = max(attempts, default=0)
        current = [node for node in nodes if node.attempt_in_job == self.attempt]
        self.nodes = {rank: node for node in current for rank in node.ranks}
        in_turn = _round_robin(self._node_turns, current, _NODES_AT_ONCE)
        for node in {*with_news, *in_turn, *filter(None, [self.nodes.get(0)])}:
            node.gauges.update(node.folder.streams, looks_back=False)
        self._read_workers(_round_robin(self._rank_turns, self.ranks, _WORKERS_AT_ONCE))

    def refresh(self, ranks: Iterable[int]) -> None:
        """Read these ranks and their nodes now, out of turn."""
        ranks = list(ranks)
        for node in {self.nodes[rank] for rank in ranks if rank in self.nodes}:
            node.gauges.update(node.folder.streams, looks_back=False)
        self._read_workers(ranks)

    def _read_workers(self, ranks: Iterable[int]) -> None:
        for rank in ranks:
            if self.worker(rank) is None and rank in self.nodes:
                self._find_workers(self.nodes[rank].folder)
            if (worker := self.worker(rank)) and (folder := self._folders.get(worker.path)):
                worker.moments.update(folder.streams, looks_back=self.is_running)

    def _find_workers(self, folder: RunFolder) -> None:
        if folder.path in self._searched:
            return
        self._searched.add(folder.path)
        for writer in sorted({*folder.writers} - {*folder.agents} - self._known_writers):
            has_ended = not layout.writer_alive(folder.path, writer)
            resource = resource_of(folder.streams, writer)
            if resource.is_readable and resource.kind in ("worker", None):
                place = (resource.attempt + folder.first_attempt, resource.rank or 0)
                held, found = (
                    self._workers.get(place),
                    LiveWorker(folder.path, writer, resource),
                )
                if not held or (resource.kind and self._replaces(found, held)):
                    self._workers[place] = found
            # Under `rankscope exec` a process learns only later that it is a rank, and which.
            if has_ended or (resource.is_readable and resource.kind is None):
                self._known_writers.add(writer)

    def _replaces(self, worker: LiveWorker, held: LiveWorker) -> bool:
        """A rank's new writer, after `exec` or `configure`, replaces the old. A fork does not."""
        if held.is_alive():
            return False
        for each in (worker, held):
            if folder := self._folders.get(each.path):
                each.moments.update(folder.streams, looks_back=False)
        return worker.moments.now.time > held.moments.now.time

"""Keeping up with a job's journals. One update costs about the same at any size of job."""

import time
from collections import deque
from collections.abc import Iterable, Iterator
from typing import TypeVar

from rankscope._base import names
from rankscope._base.records import Attributes
from rankscope._export.journal import layout, reader
from rankscope._export.journal.layout import Category
from rankscope._export.otlp.messages import item_lists, plain_attributes
from rankscope._report.report import Report
from rankscope._report.runs import Folder, Run, resource_of
from rankscope._report.totals import Recent

T = TypeVar("T")

# Besides those on the screen, an update reads this many, in turn.
_NODES_AT_ONCE, _WORKERS_AT_ONCE = 250, 256
# With no new event, the verdict is worked out again in at most this share of the time.
_VERDICT_LOAD = 0.01


class Node:
    """One supervisor: its last attempt, and its gauges."""

    def __init__(self, folder: Folder, writer: str) -> None:
        self.folder, self.gauges = folder, Recent(writer)
        self.host, self.attempt, self.alive = "", -1, False
        self.ranks: list[int] = []
        self._writer, self._events = writer, reader.StreamReader()

    def hear(self) -> bool:
        """Whether it has something new to tell."""
        was_alive, self.alive = self.alive, layout.writer_alive(self.folder.path, self._writer)
        segments, has_news = self.folder.streams.get((self._writer, Category.LIFECYCLE), ()), False
        while frames := self._events.read(segments, 2**20):
            has_news = True
            for frame in (f for f in frames if names.ATTEMPT_START.encode() in f.payload):
                for resource, records in item_lists(
                    "logs", reader.decode(Category.LIFECYCLE, frame)
                ):
                    self.host = plain_attributes(resource.attributes).get(names.HOST, "")
                    for record in (r for r in records if r.event_name == names.ATTEMPT_START):
                        facts = plain_attributes(record.attributes)
                        self.attempt, self.ranks = facts[names.ATTEMPT], facts[names.RANKS]
        return has_news or was_alive != self.alive

    def gauge(self, name: str, label: object = None) -> float | None:
        return self.gauges.now.values.get((name, label))


class Worker:
    def __init__(self, path: str, writer: str, resource: Attributes) -> None:
        self.path, self.writer, self.totals = path, writer, Recent(writer)
        self.host: str = resource.get(names.HOST, "")


def _in_turn(waiting: deque[T], everyone: Iterable[T], most: int) -> Iterator[T]:
    if not waiting:
        waiting.extend(everyone)
    return (waiting.popleft() for _ in range(min(most, len(waiting))))


class LiveJob:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.report: Report | None = None
        self.attempt = 0
        self.nodes: dict[int, Node] = {}
        """By rank, in the last attempt."""
        self._all_nodes: dict[str, Node] = {}
        self._workers: dict[tuple[int, int], Worker] = {}
        self._folders: dict[str, Folder] = {}
        self._known_writers: set[str] = set()
        self._searched: set[str] = set()
        self._node_turns: deque[Node] = deque()
        self._rank_turns: deque[int] = deque()
        self._verdict_due = 0.0

    @property
    def is_running(self) -> bool:
        return self.report.status == "running" if self.report else self.run.is_alive()

    @property
    def is_hung(self) -> bool:
        return self.is_running and 0 in self.nodes and bool(self.nodes[0].gauge(names.JOB_HUNG))

    @property
    def ranks(self) -> list[int]:
        return sorted(self.nodes or (r for attempt, r in self._workers if attempt == self.attempt))

    def worker(self, rank: int) -> Worker | None:
        return self._workers.get((self.attempt, rank))

    def update(self, run: Run) -> None:
        self.run, self._searched = run, set()
        self._folders = {folder.path: folder for folder in run.folders}
        for folder in run.folders:
            for writer in folder.agents:
                if writer not in self._all_nodes:
                    self._all_nodes[writer] = Node(folder, writer)
                self._all_nodes[writer].folder = folder
            if not folder.agents:
                self._find_workers(folder)
        nodes = list(self._all_nodes.values())
        news = {node for node in nodes if node.hear()}
        if news or time.monotonic() >= self._verdict_due:
            began = time.process_time()
            self.report = run.outline()
            self._verdict_due = time.monotonic() + (time.process_time() - began) / _VERDICT_LOAD
        attempts = [node.attempt for node in nodes] or [attempt for attempt, _ in self._workers]
        self.attempt = max(attempts, default=0)
        current = [node for node in nodes if node.attempt == self.attempt]
        self.nodes = {rank: node for node in current for rank in node.ranks}
        in_turn = _in_turn(self._node_turns, current, _NODES_AT_ONCE)
        for node in {*news, *in_turn, *filter(None, [self.nodes.get(0)])}:
            node.gauges.update(node.folder.streams, looks_back=False)
        self._read_workers(_in_turn(self._rank_turns, self.ranks, _WORKERS_AT_ONCE))

    def look_at(self, ranks: Iterable[int]) -> None:
        """Bring these up to date."""
        ranks = list(ranks)
        for node in {self.nodes[rank] for rank in ranks if rank in self.nodes}:
            node.gauges.update(node.folder.streams, looks_back=False)
        self._read_workers(ranks)

    def _read_workers(self, ranks: Iterable[int]) -> None:
        for rank in ranks:
            if self.worker(rank) is None and rank in self.nodes:
                self._find_workers(self.nodes[rank].folder)
            if (worker := self.worker(rank)) and (folder := self._folders.get(worker.path)):
                worker.totals.update(folder.streams, looks_back=self.is_running)

    def _find_workers(self, folder: Folder) -> None:
        if folder.path in self._searched:
            return
        self._searched.add(folder.path)
        for writer in sorted({*folder.writers} - {*folder.agents} - self._known_writers):
            is_final = not layout.writer_alive(folder.path, writer)
            resource = resource_of(folder.streams, writer)
            kind = resource.get(names.PROCESS_KIND)
            if resource and kind in ("worker", None):
                place = (resource.get(names.ATTEMPT, 0), resource.get(names.RANK, 0))
                held, found = self._workers.get(place), Worker(folder.path, writer, resource)
                if not held or (kind and self._succeeds(found, held)):
                    self._workers[place] = found
            # Under `rankscope exec` a process learns only later that it is a rank, and which.
            if is_final or (resource and kind is None):
                self._known_writers.add(writer)

    def _succeeds(self, worker: Worker, held: Worker) -> bool:
        """A later writer takes a rank's place, as after `exec` or `configure`. A fork does not."""
        if layout.writer_alive(held.path, held.writer):
            return False
        for each in (worker, held):
            if folder := self._folders.get(each.path):
                each.totals.update(folder.streams, looks_back=False)
        return worker.totals.now.time > held.totals.now.time

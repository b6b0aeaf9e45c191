"""The lines and events that the page holds: each rank's last, and more for featured ranks.

They are the entries of `rankscope logs`, in its order.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from rankscope._base import names
from rankscope._base.records import ERROR, WARN
from rankscope._base.text import without_colour
from rankscope._base.values import shorten
from rankscope._export.journal.frames import Frame
from rankscope._export.journal.layout import Category
from rankscope._model.codec import Struct
from rankscope._report.logs.entries import LogDecoder, LogEntry, LogFilter
from rankscope._report.page.cards import Card
from rankscope._report.page.ranks import main_attempts
from rankscope._report.reading.processes import Process
from rankscope._report.report import Report

# Two budgets each: one that the featured ranks share, and one that all the others share.
_ROWS = (8_000, 50_000)
_BYTES_READ = (200e6, 300e6)
_MAX_ROWS_A_RANK = 1_000
_ROWS_NEAR_A_FINDING = 40
_MAX_CHARACTERS, _MAX_TEXT = 12e6, 8_000
# Finding the end of an earlier attempt takes a search in each supervisor's journal. Past this many
# searches, only the nodes of featured ranks are searched.
_MAX_SEARCHES = 256
_AFTER_END_S = 5.0
_CATEGORIES = (Category.ERRORS, Category.EVENTS, Category.LINES)
_EVIDENCE = names.EVIDENCE_JSON.encode()

Quota = Callable[[int | None, int | None], int]
"""How many rows to take of an attempt and a rank."""


class ShownLine(NamedTuple):
    """A row as logs.js gets it: an array, to keep the page small."""

    time_ms: int
    attempt: int | None
    rank: int | None
    level: int
    """0, or 1 for a warning, or 2 for an error."""
    text: str


class ShownLogs(Struct):
    rows: list[ShownLine]
    whole: bool
    """Whether no line was left out."""
    quotas: list[int]
    """The most lines kept of a featured rank, and of any other."""


class LogRow(NamedTuple):
    """Rows sort by time, and those of one time as they were written."""

    time_ns: int
    written_ns: int
    stream: tuple[str, str]
    frame_start: int
    place_in_frame: int
    entry: LogEntry

    def for_page(self, longest: int) -> ShownLine:
        entry = self.entry
        level = (entry.severity >= WARN) + (entry.severity >= ERROR)
        text = shorten(without_colour(entry.text), longest)
        return ShownLine(entry.time_ns // 10**6, entry.attempt, entry.rank, level, text)


def _rows(
    process: Process, category: Category, frame: Frame, decoder: LogDecoder
) -> Iterator[LogRow]:
    place = frame.time_ns, (process.name, category.label), frame.start
    return (LogRow(each.time_ns, *place, n, each) for n, each in enumerate(decoder.entries(frame)))


class LogExcerpts:
    def __init__(self, featured: Sequence[int], ranks: int, attempts: set[int]) -> None:
        self._featured, self._attempts = {*featured, None}, attempts
        counts = len(self._featured), max(ranks - len(featured), 1)
        self._quotas = [
            min(max(rows // count // max(len(attempts), 1), 2), _MAX_ROWS_A_RANK)
            for rows, count in zip(_ROWS, counts, strict=True)
        ]
        self._last: dict[tuple[int | None, int | None, bool], set[LogRow]] = defaultdict(set)
        self._near_findings: set[LogRow] = set()
        self._is_whole = True

    def _quota(self, rank: int | None) -> int:
        return self._quotas[rank not in self._featured]

    def _backwards(
        self, process: Process, category: Category, until: float, most_bytes: float, most: Quota
    ) -> Iterator[LogRow]:
        taken: dict[tuple[int | None, int | None], int] = defaultdict(int)
        wanting, decoder = (
            set(process.ranks),
            LogDecoder(category, LogFilter(), process.first_attempt),
        )
        for frame in process.frames_before(category, until):
            rows: list[LogRow] = []
            for row in _rows(process, category, frame, decoder):
                rows.append(row)
                key = row.entry.attempt, row.entry.rank
                if category is Category.LINES and taken[key] >= most(*key):
                    break  # All of the frame's lines are of this rank, whose quota is full.
            for row in reversed(rows):
                key = row.entry.attempt, row.entry.rank
                if taken[key] < most(*key):
                    taken[key] += 1
                    yield row
                elif taken[key]:
                    self._is_whole = False
                    wanting.discard(key[1])
            most_bytes -= len(frame.payload)
            if most_bytes < 0 or (taken and not wanting):
                self._is_whole = False
                return

    def _keep(self, row: LogRow, category: Category) -> None:
        """Printed lines have their own quota, so that they cannot crowd out events and errors."""
        self._last[row.entry.attempt, row.entry.rank, category is Category.LINES].add(row)

    def add_lifecycle(self, process: Process) -> None:
        """Add all lifecycle events, reading forwards so that the decoder can drop repeats."""
        category = Category.LIFECYCLE
        decoder = LogDecoder(category, LogFilter(), process.first_attempt)
        for frame in process.frames(category):
            if frame.items == 1 and _EVIDENCE in frame.payload[:2000]:
                continue  # Evidence is large and is not shown, so it is not decoded.
            for row in _rows(process, category, frame, decoder):
                if not self._attempts or row.entry.attempt in (*self._attempts, None):
                    self._keep(row, category)

    def add_last(self, process: Process, attempt: int | None, until: float, size: float) -> None:
        def most(of_attempt: int | None, rank: int | None) -> int:
            return self._quota(rank) if attempt is None or of_attempt in (attempt, None) else 0

        for category in _CATEGORIES:
            for row in self._backwards(process, category, until, size, most):
                self._keep(row, category)

    def add_near(self, process: Process, rank: int, until: float, size: float) -> None:
        def most(_: int | None, of_rank: int | None) -> int:
            return _ROWS_NEAR_A_FINDING * (of_rank == rank)

        was_whole = self._is_whole
        for category in _CATEGORIES:
            self._near_findings.update(self._backwards(process, category, until, size, most))
        self._is_whole = was_whole

    def leave_out(self) -> None:
        self._is_whole = False

    def ever_shorter(self) -> Iterator[ShownLogs]:
        """Yield selections, each half the size of the last. The page takes the first that fits."""
        groups = [(key[1], sorted(rows)) for key, rows in self._last.items()]
        for halvings in range(12):
            quotas = [quota >> halvings for quota in self._quotas]
            quotas[0] = max(quotas[0], 10)
            kept = {
                r for rank, rows in groups for r in _tail(rows, quotas[rank not in self._featured])
            }
            is_whole = self._is_whole and len(kept) == sum(len(rows) for _, rows in groups)
            longest = max(_MAX_TEXT >> halvings, 300)
            rows = [row.for_page(longest) for row in sorted(kept | self._near_findings)]
            if sum(len(row.text) for row in rows) <= _MAX_CHARACTERS:
                yield ShownLogs(rows, is_whole, quotas)


def _tail(rows: list[LogRow], most: int) -> list[LogRow]:
    return rows[max(len(rows) - most, 0) :]


def read(
    report: Report, processes: Sequence[Process], featured: Sequence[int], cards: Sequence[Card]
) -> LogExcerpts:
    attempts = main_attempts(report)
    ends = {each.attempt: (each.ended_at or math.inf) + _AFTER_END_S for each in attempts}
    ranks = {process: process.ranks for process in processes}
    excerpts = LogExcerpts(featured, len(set().union(*ranks.values())), set(ends))
    prominent = {p for p in processes if not ranks[p].isdisjoint([*featured, None])}
    agents = sum(process.is_agent for process in processes)
    if len(attempts) < len(report.attempts):
        excerpts.leave_out()
    for process in processes:
        excerpts.add_lifecycle(process)
        share = len(prominent) if process in prominent else agents or len(processes)
        size = _BYTES_READ[process not in prominent] / share / max(len(ends), 1)
        if not (process.is_agent and ends):
            if not ends or process.resource.attempt in ends:
                excerpts.add_last(process, None, math.inf, size)
            continue
        for attempt, until in ends.items():
            if attempt == attempts[-1].attempt:
                excerpts.add_last(process, attempt, math.inf, size)
            elif process in prominent or agents * len(ends) <= _MAX_SEARCHES:
                excerpts.add_last(process, attempt, until, size)
            else:
                excerpts.leave_out()
    for card in cards:
        for rank in card.finding.ranks[:1]:
            for process in (each for each in prominent if rank in ranks[each]):
                for after_s in (0.5, _AFTER_END_S):
                    until = card.period.since + after_s
                    excerpts.add_near(process, rank, until, _BYTES_READ[0] / 100)
    return excerpts

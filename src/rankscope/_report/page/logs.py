"""The lines and events that the page holds: each rank's last, and more of those that matter."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rankscope._base import names
from rankscope._base.text import without_colour
from rankscope._base.values import shorten
from rankscope._export.journal.layout import Category
from rankscope._report.page.cards import Card
from rankscope._report.page.ranks import main_attempts
from rankscope._report.report import Report
from rankscope._report.sources import Process, Record

# Each is shared by its ranks and attempts: the featured ranks, and the rest.
_ROWS = (8_000, 50_000)
_BYTES_READ = (200e6, 300e6)
_MAX_ROWS_A_RANK = 1_000
_ROWS_NEAR_A_FINDING = 40
_MAX_CHARACTERS, _MAX_TEXT = 12e6, 8_000
# Going back to an earlier attempt means a search. With many nodes, only featured ones get it.
_MAX_SEARCHES = 256
_AFTER_END_S = 5.0
_CATEGORIES = (Category.LIFECYCLE, Category.ERRORS, Category.EVENTS, Category.LINES)
_LEVELS = {"WARN": 1, "ERROR": 2, "FATAL": 2}
# What the page shows in its own way, or other events say too.
_REPEATS = (names.EVIDENCE, names.HANG, names.HANG_END, names.STRAGGLER, names.STRAGGLER_END)
_EVIDENCE = names.EVIDENCE_JSON.encode()
_UNSHOWN = frozenset(
    [
        *(names.RANK, names.LOCAL_RANK, names.NODE_RANK, names.WORLD_SIZE, names.ATTEMPT),
        *(names.EVENT_NAME, names.EVENT_SOURCE, names.IOSTREAM, names.FILE_PATH, names.ROLE),
        *(names.CODE_FILE, names.CODE_LINE, names.CODE_FUNCTION, names.PID, names.HOST),
    ]
)

Quota = Callable[[int | None, int | None], int]
"""How many rows to take of an attempt and a rank."""
Row = tuple[float, int | None, int | None, int, str, str]
"""The time, attempt, rank, level, text and values."""


def _as_text(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.7g}"
    return value if isinstance(value, str) else json.dumps(value, default=repr, ensure_ascii=False)


def _row(record: Record, process: Process) -> Row:
    facts, text = record.attributes, without_colour(record.body)
    values = " ".join(
        f"{key}={_as_text(value)}"
        for key, value in facts.items()
        if not (key in _UNSHOWN or key in process.resource or _is_ours(record))
    )
    if record.name and record.name not in text and not _is_ours(record):
        text = f"{record.name}: {text}"
    place = facts.get(names.ATTEMPT), facts.get(names.RANK)
    level = _LEVELS.get(record.severity, 0)
    return record.time, *place, level, shorten(text, _MAX_TEXT), shorten(values, _MAX_TEXT)


def _is_ours(record: Record) -> bool:
    return record.name.startswith(names.LIFECYCLE_PREFIX)


class Excerpts:
    def __init__(self, featured: Sequence[int], ranks: int, attempts: set[int]) -> None:
        self._featured, self._attempts = {*featured, None}, attempts
        counts = len(self._featured), max(ranks - len(featured), 1)
        self._quotas = [
            min(max(rows // count // max(len(attempts), 1), 2), _MAX_ROWS_A_RANK)
            for rows, count in zip(_ROWS, counts, strict=True)
        ]
        self._last: dict[tuple[Any, Any, bool], set[Row]] = defaultdict(set)
        self._near_findings: set[Row] = set()
        self._is_whole = True

    def _quota(self, rank: int | None) -> int:
        return self._quotas[rank not in self._featured]

    def _rows(
        self, process: Process, category: Category, until: float, most_bytes: float, most: Quota
    ) -> Iterator[Row]:
        """Backwards from `until`."""
        taken: dict[tuple[Any, Any], int] = defaultdict(int)
        wanting = process.ranks()
        for frame in process.frames_before(category, until):
            if category is Category.LIFECYCLE and _EVIDENCE in frame.payload[:2000]:
                continue  # Most of the bytes, and not worth decoding.
            for record in process.records(category, frame, backwards=True):
                from_torch = process.is_agent and record.name and not _is_ours(record)
                if from_torch or record.name in _REPEATS:
                    continue
                key = record.attributes.get(names.ATTEMPT), record.attributes.get(names.RANK)
                if taken[key] >= most(*key):
                    if taken[key]:
                        self._is_whole = False
                        wanting.discard(key[1])
                    break  # A frame's records have one source.
                taken[key] += 1
                yield _row(record, process)
            most_bytes -= len(frame.payload)
            if most_bytes < 0 or (taken and not wanting):
                self._is_whole = False
                return

    def add_last(self, process: Process, attempt: int | None, until: float, size: float) -> None:
        def most(of_attempt: int | None, rank: int | None) -> int:
            return self._quota(rank) if attempt is None or of_attempt in (attempt, None) else 0

        for category in _CATEGORIES:
            for row in self._rows(process, category, until, size, most):
                # Chatter must not push out the few events and errors.
                self._last[row[1], row[2], category is Category.LINES].add(row)

    def add_near(self, process: Process, rank: int, until: float, size: float) -> None:
        def most(_: int | None, of_rank: int | None) -> int:
            return _ROWS_NEAR_A_FINDING * (of_rank == rank)

        was_whole = self._is_whole
        for category in _CATEGORIES:
            self._near_findings.update(self._rows(process, category, until, size, most))
        self._is_whole = was_whole

    def leave_out(self) -> None:
        self._is_whole = False

    def ever_shorter(self) -> Iterator[dict[str, Any]]:
        """The page takes the first that fits. Each has half the rows, and half the longest text."""
        groups = [(key[1], sorted(rows, key=_time)) for key, rows in self._last.items()]
        for halvings in range(12):
            quotas = [quota >> halvings for quota in self._quotas]
            quotas[0] = max(quotas[0], 10)
            kept = {
                r for rank, rows in groups for r in _tail(rows, quotas[rank not in self._featured])
            }
            is_whole = self._is_whole and len(kept) == sum(len(rows) for _, rows in groups)
            longest = max(_MAX_TEXT >> halvings, 300)
            rows = [
                [round(row[0], 3), *row[1:4], shorten(row[4], longest), shorten(row[5], longest)]
                for row in sorted(kept | self._near_findings, key=_time)
            ]
            if sum(len(str(row[4])) + len(str(row[5])) for row in rows) <= _MAX_CHARACTERS:
                yield {"rows": rows, "whole": is_whole, "quotas": quotas}


def _time(row: Row) -> float:
    return row[0]


def _tail(rows: list[Row], most: int) -> list[Row]:
    return rows[max(len(rows) - most, 0) :]


def read(
    report: Report, processes: Sequence[Process], featured: Sequence[int], cards: Sequence[Card]
) -> Excerpts:
    attempts = main_attempts(report)
    ends = {each.attempt: (each.ended_at or math.inf) + _AFTER_END_S for each in attempts}
    ranks = {process: process.ranks() for process in processes}
    excerpts = Excerpts(featured, len(set().union(*ranks.values())), set(ends))
    prominent = {p for p in processes if not ranks[p].isdisjoint([*featured, None])}
    agents = sum(process.is_agent for process in processes)
    if len(attempts) < len(report.attempts):
        excerpts.leave_out()
    for process in processes:
        share = len(prominent) if process in prominent else agents or len(processes)
        size = _BYTES_READ[process not in prominent] / share / max(len(ends), 1)
        if not (process.is_agent and ends):
            if not ends or process.resource.get(names.ATTEMPT, 0) in ends:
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
        for rank in card.finding["ranks"][:1]:
            for process in (each for each in prominent if rank in ranks[each]):
                until = min(card.finding["at"], card.period.until) + _AFTER_END_S
                excerpts.add_near(process, rank, until, _BYTES_READ[0] / 100)
    return excerpts

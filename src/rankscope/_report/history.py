"""What only the page shows: metric curves, and the logs around each failure. Both are bounded."""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import chain
from statistics import median
from typing import Any

from rankscope._base import names
from rankscope._base.records import Distribution
from rankscope._base.values import shorten
from rankscope._export.journal.frames import Frame
from rankscope._export.journal.layout import Category
from rankscope._report.attempts import AttemptSummary
from rankscope._report.measurements import readings
from rankscope._report.report import Report
from rankscope._report.sources import Process, Record
from rankscope._report.tables import MAX_RANKS_LISTED, series_label

_MAX_CURVES = 12
_MAX_POINTS = 240
_MAX_SNAPSHOTS_DECODED = 30_000
_STEP_TIME = "step time (s)"
_MEMORY = "memory (MiB)"

# What the page shows in its own way, or other events say too.
_REPEATS = (names.EVIDENCE, names.HANG, names.HANG_END, names.STRAGGLER, names.STRAGGLER_END)
MAX_LOG_LINES = 2_000
_MAX_LOG_ATTEMPTS = 5
_MAX_LOG_RANKS = 16
_LAST_FRAMES = 200
_LOG_CHARACTERS = 1_500_000


def _sampled_frames(process: Process, start: float, width: float) -> Iterator[tuple[int, Frame]]:
    """The frames of the first snapshot in each slot of time, in order."""
    chosen: dict[int, list[Frame]] = {}
    for frame in chain(process.frames(Category.METRICS), process.frames(Category.INTERIM)):
        frames = chosen.setdefault(int((frame.time_ns / 1e9 - start) / width), [])
        if not frames or frames[0].time_ns == frame.time_ns:
            frames.append(frame)
    return ((slot, frame) for slot in sorted(chosen) for frame in chosen[slot])


def _points(process: Process, start: float, width: float) -> Iterator[tuple[str, int, float]]:
    steps, spent = 0, 0.0
    for slot, frame in _sampled_frames(process, start, width):
        for reading in readings(frame, skip=(names.PROF_CALLS, names.PROF_DURATION)):
            value = reading.value
            if reading.name == names.MEMORY:
                yield _MEMORY, slot, value / 2**20
            elif reading.kind == "gauge":
                yield series_label(reading.label, reading.own_attributes), slot, value
            elif reading.name == names.STEP_DURATION and isinstance(value, Distribution):
                if value.total > steps:
                    yield _STEP_TIME, slot, (value.sum - spent) / (value.total - steps)
                if not reading.is_delta:
                    steps, spent = value.total, value.sum


def curves(report: Report, processes: Sequence[Process]) -> list[dict[str, Any]]:
    """A line per rank, or for many ranks their spread. Each attempt's line stands apart."""
    workers = [process for process in processes if not process.is_agent]
    slots = max(min(_MAX_POINTS, _MAX_SNAPSHOTS_DECODED // max(len(workers), 1)), 10)
    width = max((report.duration_s or 3600) / slots, 0.5)
    data: dict[str, dict[tuple[int, int], dict[int, float]]] = {_STEP_TIME: {}, _MEMORY: {}}
    for process in workers:
        attempt = process.resource.get(names.ATTEMPT, 0)
        for label, slot, value in _points(process, report.started_at, width):
            if label in data or len(data) < _MAX_CURVES:
                moment = data.setdefault(label, {}).setdefault((attempt, slot), {})
                moment[process.rank or 0] = float(f"{value:.5g}")
    ordered = sorted(data, key=lambda label: label in (_STEP_TIME, _MEMORY))
    return [_curve(label, data[label], width) for label in ordered if data[label]]


def _curve(label: str, moments: dict[tuple[int, int], dict[int, float]], width: float) -> Any:
    ranks = sorted({rank for values in moments.values() for rank in values})
    spread = len(ranks) > MAX_RANKS_LISTED
    lines: dict[str, dict[str, list[Any]]] = {}
    for (attempt, slot), values in sorted(moments.items()):
        shown = {f"rank {rank}": value for rank, value in sorted(values.items())}
        if spread:
            numbers = list(values.values())
            shown = {"lowest": min(numbers), "highest": max(numbers), "median": median(numbers)}
        for name, value in shown.items():
            line = lines.setdefault(name, {"x": [], "y": [], "attempt": [attempt]})
            if line["attempt"] != [attempt]:
                line["attempt"] = [attempt]
                line["x"].append(None)
                line["y"].append(None)
            line["x"].append(round((slot + 0.5) * width, 1))
            line["y"].append(value)
    return {"title": label, "spread": spread, "lines": lines}


def _records_before_ends(process: Process, attempts: Sequence[AttemptSummary]) -> Iterator[Record]:
    """The last frames of each attempt. The file's clock is this process's, and so is its end."""
    ends = sorted((attempt.ended_at or float("inf")) + 5 for attempt in attempts)
    for category in (Category.LINES, Category.ERRORS, Category.EVENTS, Category.LIFECYCLE):
        tails: dict[float, deque[Frame]] = {}
        for frame in process.frames(category):
            end = next((end for end in ends if frame.time_ns / 1e9 <= end), float("inf"))
            tail = tails.setdefault(end, deque(maxlen=_LAST_FRAMES))
            tail.append(frame)
            if frame.items > MAX_LOG_LINES // 4 and len(tail) > 8:
                tail.popleft()
        for frame in chain.from_iterable(tails.values()):
            yield from process.records(category, frame)


def logs(report: Report, processes: Sequence[Process]) -> list[list[Any]]:
    """Rows of time, attempt, rank, severity and text: the last of each rank that matters."""
    troubled = [a for a in report.attempts[:-1] if a.status == "failed"][1 - _MAX_LOG_ATTEMPTS :]
    attempts = troubled + report.attempts[-1:]
    blamed = [attempt.culprit["rank"] for attempt in attempts if attempt.culprit]
    ranks = set(list(dict.fromkeys([*blamed, *range(_MAX_LOG_RANKS)]))[:_MAX_LOG_RANKS])
    wanted = {attempt.attempt for attempt in attempts}
    kept: dict[tuple[Any, Any], list[Record]] = {}
    for process in processes:
        if not _concerns(process, ranks):
            continue
        for record in _records_before_ends(process, attempts):
            attempt, rank = (record.attributes.get(key) for key in (names.ATTEMPT, names.RANK))
            ours = (
                not process.is_agent
                or not record.name
                or record.name.startswith(names.LIFECYCLE_PREFIX)
            )
            if (
                ours
                and record.name not in _REPEATS
                and (attempt in wanted or not wanted)
                and rank in (None, *ranks)
            ):
                kept.setdefault((attempt, rank), []).append(record)
    share = MAX_LOG_LINES // max(len(kept), 1)
    rows: list[list[Any]] = [
        [round(record.time, 3), *key, record.severity, record.body]
        for key, records in kept.items()
        for record in sorted(records, key=lambda record: record.time)[-share:]
    ]
    longest = 8_000
    while longest > 500 and sum(min(len(row[4]), longest) for row in rows) > _LOG_CHARACTERS:
        longest //= 2
    return sorted(([*row[:4], shorten(row[4], longest)] for row in rows), key=lambda row: row[0])


def _concerns(process: Process, ranks: set[int]) -> bool:
    if not process.is_agent:
        return process.rank is None or process.rank in ranks
    starts = (r for r in process.lifecycle() if r.name == names.ATTEMPT_START)
    return any(ranks.intersection(start.attributes[names.RANKS]) for start in starts)

"""Every metric over time, for as many ranks and moments as the page has room for."""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from rankscope._base import names
from rankscope._base.records import Distribution
from rankscope._export.journal.frames import Frame
from rankscope._export.journal.layout import Category
from rankscope._report.measurements import Reading, readings, sample
from rankscope._report.page.ranks import label_of, rounded, title_of
from rankscope._report.report import Report
from rankscope._report.sources import Process

_MAX_RANKS = 256
_MAX_LINES = 20_000
_MAX_POINTS_A_LINE = 1_500
# Each is shared by its ranks: the first featured rank, the other featured ones, and the rest.
_BYTES_READ = (100e6, 50e6, 40e6)
_POINTS = (60_000, 90_000, 150_000)
_UNDRAWN = (
    *(names.PROF_CALLS, names.PROF_DURATION, names.PROF_DEVICE_DURATION, names.STALE),
    *(names.TRAINING_TIME, names.CHECKPOINT_TIME, names.DISTRIBUTION_SUFFIX),
    *(names.WORKER_UP, names.WORKER_HUNG, names.WORKER_STRAGGLING, names.WORKER_SILENCE),
)
_FIRST = ("loss", names.STEP_DURATION, names.WAITING_DURATION, names.MEMORY)

Points = list[tuple[float, float]]


class _Key(NamedTuple):
    label: str
    unit: str
    rank: int | None


def _snapshots(process: Process, most_bytes: float) -> tuple[list[tuple[Frame, bool]], bool]:
    """Frames, each with whether no later one repeats its news. And whether they are all of them."""
    size = process.size(Category.METRICS)
    exports = list(process.spaced_frames(Category.METRICS, most_bytes))
    has_room = size + process.size(Category.INTERIM) <= most_bytes
    last = process.last_snapshot()
    interim = process.frames(Category.INTERIM) if has_room else ()
    newest = last[0].time_ns if last else math.inf
    found = [(frame, True) for frame in exports if frame.time_ns < newest]
    found += [(frame, False) for frame in interim if frame.time_ns < newest]
    found += [(frame, True) for frame in last]
    return sorted(found, key=lambda each: each[0].time_ns), size <= most_bytes


class _Line:
    def __init__(self) -> None:
        self.points: Points = []
        self._has_extremes = False
        self._count, self._sum = 0, 0.0

    def add(self, reading: Reading, time: float, is_final: bool) -> None:
        value = reading.value
        if reading.kind == "gauge":
            # A gauge repeats its last value for ever. Its extremes say when it really had one.
            self._has_extremes |= bool(reading.extremes)
            if not self._has_extremes:
                self.points.append((time, value))
            elif is_final:
                self.points += [(e.time_unix_nano / 1e9, e.as_double) for e in reading.extremes]
        elif reading.is_delta and not is_final:
            return
        elif isinstance(value, Distribution):
            if value.total > self._count:
                self.points.append((time, (value.sum - self._sum) / (value.total - self._count)))
            if not reading.is_delta:
                self._count, self._sum = value.total, value.sum
        else:
            self._sum = value + self._sum * reading.is_delta
            self.points.append((time, self._sum))


def _lines(process: Process, frames: Sequence[tuple[Frame, bool]]) -> Iterator[tuple[_Key, Points]]:
    found: dict[_Key, _Line] = {}
    for frame, is_final in frames:
        for reading in readings(frame, lambda name: not name.endswith(_UNDRAWN), False):
            rank = reading.take_rank() if process.is_agent else process.rank
            if rank is not None or not process.is_agent:
                label = label_of(reading.label, reading.own_attributes)
                key = _Key(label, reading.unit, rank)
                if key not in found:
                    found[key] = _Line()
                found[key].add(reading, frame.time_ns / 1e9, is_final)
    return ((key, line.points) for key, line in found.items() if line.points)


def thinned(points: Points, most: int) -> Points:
    """The lowest and highest of each stretch, so that no spike is lost."""
    if len(points) <= most:
        return points
    stretch, kept = math.ceil(len(points) / max(most // 2, 1)), {points[-1]}
    for start in range(0, len(points), stretch):
        part = points[start : start + stretch]
        kept |= {pick(part, key=lambda point: point[1]) for pick in (min, max)}
    return sorted(kept)


def _chosen(
    report: Report, processes: Sequence[Process], featured: Sequence[int]
) -> dict[int | None, int]:
    """The ranks to draw, each with its tier in the budgets."""
    present = {process.rank for process in processes if not process.is_agent}
    series = len({(value.name, repr(value.attributes)) for value in report.metrics})
    most = min(max(_MAX_LINES // max(series, 1), 2), _MAX_RANKS)
    first = [rank for rank in (*featured, None) if rank in present][:most]
    rest = sample(sorted(r for r in present.difference(first) if r is not None), most - len(first))
    return {rank: min(place, 1) for place, rank in enumerate(first)} | dict.fromkeys(rest, 2)


def _order(curve: dict[str, Any]) -> tuple[bool, bool, int, bool, str]:
    """The loss, the pace and the memory, and then the rest. What never moves comes last."""
    key = curve["key"]
    is_flat = all(len({*line["y"], None}) <= 2 for line in curve["lines"].values())
    is_ours = key.startswith((names.LIFECYCLE_PREFIX, "process.", "hw."))
    place = _FIRST.index(key) if key in _FIRST else len(_FIRST)
    return is_flat, "loss" not in key.lower(), place, is_ours, key


def read(
    report: Report, processes: Sequence[Process], featured: Sequence[int]
) -> dict[str, dict[str, Any]]:
    """By label. A line's times count from the job's start, and it breaks between processes."""
    tiers = _chosen(report, processes, featured)
    sources = []
    for process in processes:
        if found := [tiers[rank] for rank in process.ranks() if rank in tiers]:
            sources.append((min(found), process))
    curves: dict[str, dict[str, Any]] = {}
    for tier, group in groupby(sorted(sources, key=lambda each: each[0]), lambda each: each[0]):
        members = [process for _, process in group]
        for process in members:
            frames, is_whole = _snapshots(process, _BYTES_READ[tier] / len(members))
            lines = [(key, points) for key, points in _lines(process, frames) if key.rank in tiers]
            most = min(_POINTS[tier] // len(members) // max(len(lines), 1), _MAX_POINTS_A_LINE)
            for (label, unit, rank), points in lines:
                if label not in curves:
                    curves[label] = {
                        "key": label,
                        "title": title_of(label),
                        "unit": unit,
                        "lines": {},
                    }
                line = curves[label]["lines"].setdefault(rank, {"x": [], "y": []})
                kept = [each for each in thinned(points, most) if math.isfinite(each[1])]
                line["x"] += [*(round(time - report.started_at, 2) for time, _ in kept), None]
                line["y"] += [*(rounded(value) for _, value in kept), None]
                line |= {} if is_whole else {"sampled": True}
    return {curve["key"]: curve for curve in sorted(curves.values(), key=_order)}


def span(curves: dict[str, dict[str, Any]]) -> list[float]:
    lines = (line for curve in curves.values() for line in curve["lines"].values())
    times = [time for line in lines for time in line["x"] if time is not None] or [0.0]
    return [min(times), max(*times, min(times) + 1)]

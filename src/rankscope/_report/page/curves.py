"""Every metric over time, for as many ranks and moments as the page has room for."""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from rankscope._base import names
from rankscope._base.records import Distribution
from rankscope._export.journal import reader
from rankscope._export.journal.frames import Frame
from rankscope._export.journal.layout import Category
from rankscope._report import losses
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
_MAX_RUNS_A_LINE = 50
_UNDRAWN = (
    *(names.PROF_CALLS, names.PROF_DURATION, names.PROF_DEVICE_DURATION),
    *(names.TRAINING_TIME, names.CHECKPOINT_TIME, names.DISTRIBUTION_SUFFIX),
    *(names.WORKER_UP, names.WORKER_HUNG, names.WORKER_STRAGGLING, names.WORKER_SILENCE),
)
_FIRST = (names.STEP_DURATION, names.WAITING_DURATION, names.MEMORY)

Points = list[tuple[float, float]]


class _Key(NamedTuple):
    name: str
    label: str
    rank: int | None


class _Snapshot(NamedTuple):
    frame: Frame
    is_final: bool
    """No later snapshot repeats its extremes, or under delta temporality its counts."""


class _NonfiniteRun(NamedTuple):
    since: float
    until: float
    value: str
    step: int | None = None


def _snapshots(process: Process, most_bytes: float) -> list[_Snapshot]:
    exports = list(process.spaced_frames(Category.METRICS, most_bytes))
    has_room = process.size(Category.METRICS) + process.size(Category.INTERIM) <= most_bytes
    last = process.last_snapshot()
    interim = process.frames(Category.INTERIM) if has_room else ()
    newest = last[0].time_ns if last else math.inf
    found = [_Snapshot(frame, True) for frame in exports if frame.time_ns < newest]
    found += [_Snapshot(frame, False) for frame in interim if frame.time_ns < newest]
    found += [_Snapshot(frame, True) for frame in last]
    return sorted(found, key=lambda each: each.frame.time_ns)


class _Line:
    def __init__(self, unit: str) -> None:
        self.unit = unit
        self.points: Points = []
        self.nonfinite: list[_NonfiniteRun] = []
        self._has_extremes = False
        self._count, self._sum = 0, 0.0

    def add(self, reading: Reading, time: float, is_final: bool) -> None:
        value = reading.value
        if reading.kind == "gauge":
            # A gauge repeats its last value for ever. Its extremes say when it really had one.
            self._has_extremes |= bool(reading.extremes)
            if not self._has_extremes or reading.name == names.STALE:
                self.points.append((time, value))
            if is_final:
                self.add_extremes(reading)
        elif reading.is_delta and not is_final:
            return
        elif isinstance(value, Distribution):
            if value.total > self._count:
                self.points.append((time, (value.sum - self._sum) / (value.total - self._count)))
            if not reading.is_delta:
                self._count, self._sum = value.total, value.sum
        else:
            if reading.name == names.STEPS and not self.points and value:
                self.points.append((reading.start, 1))  # It starts as the first step ends.
            self._sum = value + self._sum * reading.is_delta
            self.points.append((time, self._sum))

    def add_extremes(self, reading: Reading) -> None:
        self.points += [(each.time_unix_nano / 1e9, each.as_double) for each in reading.extremes]


def _lines(process: Process, most_bytes: float) -> dict[_Key, _Line]:
    # By series. Its line has no text, and its marks of being stale have `nan`, `inf` or `-inf`.
    found: dict[tuple[_Key, str], _Line] = {}

    def each_line(frame: Frame) -> Iterator[tuple[_Line, Reading]]:
        for reading in readings(frame, lambda name: not name.endswith(_UNDRAWN), False):
            rank = reading.take_rank() if process.is_agent else process.rank
            if rank is not None or not process.is_agent:
                is_mark = reading.name == names.STALE
                text = str(float(reading.attributes.pop(names.METRIC_VALUE))) if is_mark else ""
                key = _Key(reading.label, label_of(reading.label, reading.own_attributes), rank)
                if (key, text) not in found:
                    found[key, text] = _Line(reading.unit)
                yield found[key, text], reading

    for frame, is_final in _snapshots(process, most_bytes):
        for line, reading in each_line(frame):
            line.add(reading, frame.time_ns / 1e9, is_final)
    if process.size(Category.METRICS) > most_bytes:  # A loss's outline has the spikes in the rest.
        for _, frame in reader.last_snapshot(process.segments(Category.INTERIM)):
            for line, reading in each_line(frame):
                line.add_extremes(reading)
    lines = {key: line for (key, text), line in found.items() if line.points and not text}
    for (key, text), line in found.items():
        line.points = sorted(set(line.points))
        if text and key in lines:
            lines[key].nonfinite += _runs(line.points, text)
    _number_first_runs(process, lines)
    return lines


def _runs(marks: Points, value: str) -> Iterator[_NonfiniteRun]:
    """From the course of `rankscope.metric.stale`."""
    since = None
    for time, is_on in marks:
        if is_on and since is None:
            since = time
        elif not is_on and since is not None:
            yield _NonfiniteRun(since, time, value)
            since = None
    if since is not None:
        yield _NonfiniteRun(since, marks[-1][0], value)


def _number_first_runs(process: Process, lines: dict[_Key, _Line]) -> None:
    """The first value of each name that was not finite has an event, which gives its step."""
    broken = {key: line for key, line in lines.items() if line.nonfinite}
    for event in process.lifecycle() if broken else ():
        name = event.attributes.get(names.METRIC_NAME) if event.name == names.NONFINITE else None
        if own := [line.nonfinite for key, line in broken.items() if key.name == name]:
            runs = min(own, key=min)
            runs.sort()
            if abs(runs[0].since - event.time) < 1:
                runs[0] = runs[0]._replace(step=event.attributes.get(names.STEP_NUMBER))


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


def _order(curve: dict[str, Any], the_loss: str | None) -> tuple[bool, bool, bool, int, bool, str]:
    """The losses, the pace and the memory, and then the rest. What never moves comes last."""
    key = curve["key"]
    is_flat = all(len({*line["y"], None}) <= 2 for line in curve["lines"].values())
    is_ours = key.startswith((names.LIFECYCLE_PREFIX, "process.", "hw."))
    place = _FIRST.index(key) if key in _FIRST else len(_FIRST)
    return key != the_loss, is_flat, "loss" not in curve["name"].lower(), place, is_ours, key


def _draw(line: _Line, drawn: dict[str, Any], most: int, origin: float) -> None:
    """Add one process's part of a line, which breaks where its values were not finite."""
    runs = sorted(line.nonfinite)[:_MAX_RUNS_A_LINE]
    kept = [each for each in thinned(line.points, most) if math.isfinite(each[1])]
    # The last finite value before a run is dated a moment after the run's start.
    breaks = [((run.since + run.until) / 2, math.nan) for run in runs]
    for time, value in [*sorted(kept + breaks, key=lambda point: point[0]), (0, math.nan)]:
        drawn["x"].append(None if math.isnan(value) else round(time - origin, 3))
        drawn["y"].append(None if math.isnan(value) else rounded(value))
    for run in runs:
        at, until = (round(time - origin, 3) for time in run[:2])
        shown = {"at": at, "until": until, "text": run.value, "step": run.step}
        drawn.setdefault("nonfinite", []).append(shown)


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
            most_bytes = _BYTES_READ[tier] / len(members)
            lines = {k: line for k, line in _lines(process, most_bytes).items() if k.rank in tiers}
            most = min(_POINTS[tier] // len(members) // max(len(lines), 1), _MAX_POINTS_A_LINE)
            for (name, label, rank), line in lines.items():
                if label not in curves:
                    about = {"name": name, "title": title_of(label), "unit": line.unit}
                    curves[label] = {"key": label, **about, "lines": {}}
                drawn = curves[label]["lines"].setdefault(rank, {"x": [], "y": []})
                _draw(line, drawn, most, report.started_at)
                drawn |= {"sampled": True} if process.size(Category.METRICS) > most_bytes else {}
    loss = losses.of_training(losses.Series.of(v.name, v.attributes) for v in report.metrics)
    the_loss = loss and label_of(loss.name, dict(loss.attributes))
    return {c["key"]: c for c in sorted(curves.values(), key=lambda c: _order(c, the_loss))}


def span(curves: dict[str, dict[str, Any]]) -> list[float]:
    lines = (line for curve in curves.values() for line in curve["lines"].values())
    times = [time for line in lines for time in line["x"] if time is not None] or [0.0]
    return [min(times), max(*times, min(times) + 1)]

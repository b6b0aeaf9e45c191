"""Every metric over time, for as many ranks and moments as the page has room for."""

import json
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rankscope._base import names
from rankscope._export.journal.frames import Frame
from rankscope._export.journal.layout import Category
from rankscope._model.codec import Struct
from rankscope._model.parts.progress import Numbering
from rankscope._report.page import exact_points
from rankscope._report.page.exact_points import StepPoint
from rankscope._report.page.ranks import label_of, rounded, title_of
from rankscope._report.reading import losses
from rankscope._report.reading.measurements import sample
from rankscope._report.reading.numbering import numberings
from rankscope._report.reading.processes import Process
from rankscope._report.reading.series import OUR_PREFIXES, Reading, SeriesTotals, TimedValue
from rankscope._report.report import Report

_MAX_RANKS = 256
_MAX_LINES = 20_000
_MAX_POINTS_A_LINE = 1_500
# The budgets of three tiers: the first featured rank, the other featured ranks, and the rest.
_BYTES_READ = (100e6, 50e6, 40e6)
_POINTS = (60_000, 90_000, 150_000)
_MAX_RUNS_A_LINE = 50
_UNDRAWN = (
    *(names.PROF_CALLS, names.PROF_DURATION, names.PROF_DEVICE_DURATION),
    *(names.TRAINING_TIME, names.CHECKPOINT_TIME, names.DISTRIBUTION_SUFFIX),
    *(names.STEP_CURRENT, names.JOB_TRIAL, names.CHECKPOINTS),
    *(names.HOTSPOT_SHARE, names.DATA_PARALLEL_SIZE, names.SAMPLES, names.TOKENS),
    *(names.WORKER_UP, names.WORKER_HUNG, names.WORKER_STRAGGLING, names.WORKER_SILENCE),
)
_FIRST = (names.STEP_DURATION, names.WAITING_DURATION, names.MEMORY)

Points = list[TimedValue]


class NonfiniteMark(Struct):
    at: float
    until: float
    text: str
    step: int | None


class StepLine(Struct):
    """A line's values with their exact steps. None breaks it."""

    x: list[float | None]
    y: list[float | None]
    steps: list[int | None]
    trials: list[int | None]


class RankLine(Struct):
    """Times count from the job's start. None breaks the line, as between two processes."""

    x: list[float | None]
    y: list[float | None]
    nonfinite: list[NonfiniteMark]
    sampled: bool = False
    """Only some of the rank's exports were read."""
    by_step: StepLine | None = None


class Curve(Struct):
    """One chart, as curves.js gets it."""

    key: str
    """The metric's name with its attributes."""
    name: str
    title: str
    unit: str
    lines: dict[str, RankLine]
    """By the rank as JSON text, which is `null` for a process that has no rank."""


class _CurveKey(NamedTuple):
    name: str
    label: str
    rank: int | None


class _MetricsFrame(NamedTuple):
    frame: Frame
    is_final: bool
    """No later snapshot repeats its extremes, or under delta temporality its counts."""


class _NonfiniteRun(NamedTuple):
    """A stretch of time in which a metric's values were not finite."""

    since: float
    until: float
    value: str
    step: int | None = None


def _snapshots(process: Process, most_bytes: float) -> list[_MetricsFrame]:
    exports = list(process.spaced_frames(Category.METRICS, most_bytes))
    has_room = process.size(Category.METRICS) + process.size(Category.INTERIM) <= most_bytes
    last = process.last_snapshot()
    interim = process.frames(Category.INTERIM) if has_room else ()
    newest = last[0].time_ns if last else math.inf
    found = [_MetricsFrame(frame, True) for frame in exports if frame.time_ns < newest]
    found += [_MetricsFrame(frame, False) for frame in interim if frame.time_ns < newest]
    found += [_MetricsFrame(frame, True) for frame in last]
    return sorted(found, key=lambda each: each.frame.time_ns)


class _Line:
    """The points of one series of one process."""

    def __init__(self, unit: str) -> None:
        self.unit = unit
        self.points: Points = []
        self.nonfinite: list[_NonfiniteRun] = []
        self._has_extremes = False
        self._count, self._sum = 0, 0.0

    def add(self, reading: Reading, time: float, is_final: bool) -> None:
        if reading.kind == "gauge":
            # A gauge repeats its last value for ever. Its extremes say when it really had one.
            self._has_extremes |= bool(reading.exemplars)
            if not self._has_extremes or reading.nonfinite:
                self.points.append(TimedValue(time, reading.value))
            if is_final and reading.exemplars:
                self.points += reading.extremes
        elif reading.is_delta and not is_final:
            return
        elif reading.kind == "histogram":  # It is drawn as the mean since the point before.
            count, total = reading.histogram.total, reading.histogram.sum
            if count > self._count:
                self.points.append(TimedValue(time, (total - self._sum) / (count - self._count)))
            self._count, self._sum = count, total
        else:
            if reading.name == names.STEPS and not self.points and reading.value:
                # The counter starts at the end of the first step.
                self.points.append(TimedValue(reading.start, 1))
            self.points.append(TimedValue(time, reading.value))


def _renumber_steps(line: _Line, numbering: Numbering) -> None:
    """The page finds the step of any moment from this line, so give it the training's numbers."""
    points = [TimedValue(time, numbering.number(int(count) - 1) + 1) for time, count in line.points]
    starts = (TimedValue(r.began_at, r.first_step) for r in numbering.ranges if r.first_count > 1)
    line.points = sorted([*points, *starts])


def _lines(process: Process, numbering: Numbering, most_bytes: float) -> dict[_CurveKey, _Line]:
    # A series is under its key and None. Its stale flags are under `nan`, `inf` or `-inf`.
    found: dict[tuple[_CurveKey, str | None], _Line] = {}
    totals = SeriesTotals(lambda name: not name.endswith(_UNDRAWN), buckets=False)

    def each_line(frame: Frame, is_final: bool) -> Iterator[tuple[_Line, Reading]]:
        for reading in (totals if is_final else totals.copy()).add([frame]):
            rank = reading.rank if process.is_agent else process.rank
            if rank is not None or not process.is_agent:
                name, attributes = reading.label, reading.own_attributes(process.is_agent)
                key = _CurveKey(name, label_of(name, attributes), rank), reading.nonfinite
                if key not in found:
                    found[key] = _Line(reading.unit)
                yield found[key], reading

    for frame, is_final in _snapshots(process, most_bytes):
        for line, reading in each_line(frame, is_final):
            line.add(reading, frame.time_ns / 1e9, is_final)
    if process.size(Category.METRICS) > most_bytes:
        # Exports were skipped. The last interim snapshot has a loss's extremes over the whole run.
        for frame in process.last_snapshot(Category.INTERIM):
            for line, reading in each_line(frame, is_final=False):
                line.points += reading.extremes
    lines = {key: line for (key, text), line in found.items() if line.points and not text}
    for (key, text), line in found.items():
        line.points = sorted(set(line.points))
        if text and key in lines:
            lines[key].nonfinite += _runs(line.points, text)
    _number_first_runs(process, numbering, lines)
    for key, line in lines.items():
        if key.name == names.STEPS:
            _renumber_steps(line, numbering)
    return lines


def _runs(marks: Points, value: str) -> Iterator[_NonfiniteRun]:
    """Find the stretches in which a stale flag was on."""
    since = None
    for time, is_on in marks:
        if is_on and since is None:
            since = time
        elif not is_on and since is not None:
            yield _NonfiniteRun(since, time, value)
            since = None
    if since is not None:
        yield _NonfiniteRun(since, marks[-1][0], value)


def _number_first_runs(
    process: Process, numbering: Numbering, lines: dict[_CurveKey, _Line]
) -> None:
    """Give each metric's first non-finite run its step, from the event that reported it."""
    broken = {key: line for key, line in lines.items() if line.nonfinite}
    for event in process.lifecycle() if broken else ():
        name = event.attributes.get(names.METRIC_NAME) if event.name == names.NONFINITE else None
        if own := [line.nonfinite for key, line in broken.items() if key.name == name]:
            runs = min(own, key=min)
            runs.sort()
            count = event.attributes.get(names.STEP_NUMBER)
            if abs(runs[0].since - event.time) < 1 and count is not None:
                runs[0] = runs[0]._replace(step=numbering.number(count))


def thinned(points: Points, most: int) -> Points:
    """Keep the lowest and the highest point of each stretch, so that no spike is lost."""
    if len(points) <= most:
        return points
    stretch, kept = math.ceil(len(points) / max(most // 2, 1)), {points[-1]}
    for start in range(0, len(points), stretch):
        part = points[start : start + stretch]
        kept |= {pick(part, key=lambda point: point.value) for pick in (min, max)}
    return sorted(kept)


def _tiers(
    report: Report, processes: Sequence[Process], featured: Sequence[int]
) -> dict[int | None, int]:
    """Choose the ranks to draw, and return the tier of each."""
    present = {process.rank for process in processes if not process.is_agent}
    series = len({(value.name, repr(value.attributes)) for value in report.metrics})
    most = min(max(_MAX_LINES // max(series, 1), 2), _MAX_RANKS)
    first = [rank for rank in (*featured, None) if rank in present][:most]
    rest = sample(sorted(r for r in present.difference(first) if r is not None), most - len(first))
    return {rank: min(place, 1) for place, rank in enumerate(first)} | dict.fromkeys(rest, 2)


def _order(curve: Curve, the_loss: str | None) -> tuple[bool, bool, bool, int, bool, str]:
    """Losses come first, then step time and memory, then the rest. Flat curves come last."""
    key = curve.key
    is_flat = all(len({*line.y, None}) <= 2 for line in curve.lines.values())
    place = _FIRST.index(key) if key in _FIRST else len(_FIRST)
    is_ours = key.startswith(OUR_PREFIXES)
    return key != the_loss, is_flat, "loss" not in curve.name.lower(), place, is_ours, key


def _draw(line: _Line, drawn: RankLine, most: int, origin: float) -> None:
    """Add one process's part of a rank's line, which breaks where values were not finite."""
    runs = sorted(line.nonfinite)[:_MAX_RUNS_A_LINE]
    kept = [each for each in thinned(line.points, most) if math.isfinite(each.value)]
    # A break goes in the middle of its run, as the last finite value is dated just after the start.
    breaks = [TimedValue((run.since + run.until) / 2, math.nan) for run in runs]
    for time, value in [*sorted(kept + breaks, key=lambda point: point.time), (0, math.nan)]:
        drawn.x.append(None if math.isnan(value) else round(time - origin, 3))
        drawn.y.append(None if math.isnan(value) else rounded(value))
    for run in runs:
        at, until = (round(time - origin, 3) for time in (run.since, run.until))
        drawn.nonfinite.append(NonfiniteMark(at, until, run.value, run.step))


def _draw_by_step(points: Sequence[StepPoint], drawn: StepLine, origin: float) -> None:
    for point in (*points, None):
        is_drawn = point is not None and math.isfinite(point.value)
        drawn.x.append(round(point.time - origin, 2) if point and is_drawn else None)
        drawn.y.append(rounded(point.value) if point and is_drawn else None)
        drawn.steps.append(point.step if point else None)
        drawn.trials.append(point.trial if point else None)


def read(report: Report, processes: Sequence[Process], featured: Sequence[int]) -> dict[str, Curve]:
    """Return the curves by their keys, in the order in which the page shows them."""
    tiers = _tiers(report, processes, featured)
    by_tier: dict[int, list[Process]] = {}
    for process in processes:
        if found := [tiers[rank] for rank in process.ranks if rank in tiers]:
            by_tier.setdefault(min(found), []).append(process)
    curves: dict[str, Curve] = {}
    numbering = numberings([each for members in by_tier.values() for each in members])
    for tier, members in sorted(by_tier.items()):
        most_bytes = _BYTES_READ[tier] / len(members)
        for process in members:
            own = numbering[process.name]
            lines = {k: v for k, v in _lines(process, own, most_bytes).items() if k.rank in tiers}
            most = min(_POINTS[tier] // len(members) // max(len(lines), 1), _MAX_POINTS_A_LINE)
            is_sampled = process.size(Category.METRICS) > most_bytes
            for (name, label, rank), line in lines.items():
                if label not in curves:
                    curves[label] = Curve(label, name, title_of(label), line.unit, {})
                drawn = curves[label].lines.setdefault(json.dumps(rank), RankLine([], [], []))
                drawn.sampled |= is_sampled
                _draw(line, drawn, most, report.started_at)
            for label, points in exact_points.read(process, own, most_bytes, most).items():
                if label in curves and (
                    drawn_line := curves[label].lines.get(json.dumps(process.rank))
                ):
                    drawn_line.by_step = drawn_line.by_step or StepLine([], [], [], [])
                    _draw_by_step(points, drawn_line.by_step, report.started_at)
    loss = losses.of_training(losses.LossSeries.of(v.name, v.attributes) for v in report.metrics)
    the_loss = loss and label_of(loss.name, dict(loss.attributes))
    return {c.key: c for c in sorted(curves.values(), key=lambda c: _order(c, the_loss))}


def span(curves: dict[str, Curve]) -> list[float]:
    """Return the first and last time of any curve, at least a second apart."""
    lines = (line for curve in curves.values() for line in curve.lines.values())
    times = [time for line in lines for time in line.x if time is not None] or [0.0]
    return [min(times), max(*times, min(times) + 1)]

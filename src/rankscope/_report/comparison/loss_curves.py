"""A run's losses by step, and their levels at the last steps that two runs both reached."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import combinations, islice, pairwise, starmap
from statistics import fmean, median, stdev
from typing import NamedTuple

from rankscope._export.journal.layout import Category
from rankscope._report.comparison.estimates import STRETCHES, Estimate
from rankscope._report.reading import losses
from rankscope._report.reading.losses import LossSeries
from rankscope._report.reading.moments import MetricsMoment
from rankscope._report.reading.numbering import numberings
from rankscope._report.reading.processes import Process
from rankscope._report.reading.values import chunks

# Losses are compared over the last part of the steps: the smallest share with enough values.
_SHARES = (0.1, 0.25, 0.5, 0.75)
_ENOUGH, _LEAST = 8, 3
# A gauge's last values are a fair sample of the loss, and its extremes are not. So the extremes are
# used only if a run has fewer last values than this.
_ENOUGH_LAST_VALUES = 160
_MAX_FITTED, _MAX_INDEPENDENT = 48, 24
# Another seed can leave a healthy run this far behind, as a share of its steps.
_BEHIND = 0.25
_MAX_RANKS, _MAX_SAMPLES, _BYTES_A_STRIDE = 4, 1_600, 2**22


class StepValue(NamedTuple):
    step: float
    value: float


@dataclass
class LossCurve:
    last_values: list[StepValue] = field(default_factory=list)
    extremes: set[StepValue] = field(default_factory=set)


def by_step(workers: Sequence[Process]) -> dict[LossSeries, LossCurve]:
    """The losses through all attempts, of the last trial. A step that was done again counts once.

    Empty for a journal that has no single values.
    """
    ranks = sorted({each.rank or 0 for each in workers})
    chosen = ranks[:: math.ceil(len(ranks) / _MAX_RANKS) or 1]
    read = [
        each for each in workers if (each.rank or 0) in chosen and each.resource.kind != "child"
    ]
    numbering = numberings(read)
    found: dict[tuple[LossSeries, int | None], dict[int, float]] = {}
    attempts: dict[int | None, int] = {}
    for process in sorted(read, key=lambda each: each.resource.attempt):
        own, attempt = numbering[process.name], process.resource.attempt
        trial, is_new = own.ranges[-1].trial, attempts.get(process.rank, attempt) != attempt
        if is_new and (trial or not own.strength):  # Its steps do not go on from the earlier ones.
            found = {key: values for key, values in found.items() if key[1] != process.rank}
        attempts[process.rank] = attempt
        stride = max(process.size(Category.VALUES) // _BYTES_A_STRIDE, 1)
        for chunk in chunks(process, own, losses.NAMES.__contains__):
            values = found.setdefault(
                (LossSeries.of(chunk.name, chunk.attributes), process.rank), {}
            )
            rows = islice(
                zip(chunk.steps, chunk.trials, chunk.values, strict=True), 0, None, stride
            )
            values.update(
                (step, value)
                for step, of_trial, value in rows
                if step is not None and (of_trial or 0) == trial and math.isfinite(value)
            )
    curves: dict[LossSeries, LossCurve] = {}
    for (series, _), values in found.items():
        curves.setdefault(series, LossCurve()).last_values += starmap(StepValue, values.items())
    return curves if all(each.last_values for each in curves.values()) else {}


def add_curves(curves: dict[LossSeries, LossCurve], moments: Sequence[MetricsMoment]) -> None:
    """Add one process's values. Where no steps were counted, each value counts as one."""
    for series in moments[-1].losses if moments else ():
        curve, before = curves.setdefault(series, LossCurve()), None
        steps = [(at.time, at.steps or at.loss_counts.get(series, 0)) for at in moments]
        for at, (_, step) in zip(moments, steps, strict=True):
            value = at.losses.get(series, math.nan)
            if math.isfinite(value) and value != before:  # A gauge repeats its last value.
                curve.last_values.append(StepValue(step, before := value))
            extremes = at.loss_extremes.get(series, ())
            curve.extremes.update(
                StepValue(_step_at(time, steps), value) for time, value in extremes
            )


def _step_at(time: float, steps: Sequence[tuple[float, int]]) -> float:
    after = min(bisect_left(steps, (time, 0)), len(steps) - 1)
    (since, first), (until, last) = steps[max(after - 1, 0)], steps[after]
    return first + (last - first) * min((time - since) / (until - since), 1) if after else last


class Levels(NamedTuple):
    first_step: int
    last_step: int
    a: Estimate
    b: Estimate
    progress: float
    """How far the better run's loss fell over `_BEHIND` of its steps. A smaller gap is noise."""


def _within(samples: Sequence[StepValue], first: float, last: float) -> list[StepValue]:
    return [each for each in samples if first <= each.step <= last]


def _slope(samples: Sequence[StepValue]) -> float:
    """Return the Theil-Sen slope, which a spike does not move."""
    pairs = combinations(samples[:: math.ceil(len(samples) / _MAX_FITTED)], 2)
    return median([(v - u) / (t - s) for (s, u), (t, v) in pairs if t - s >= 1] or [0.0])


def _scatter(samples: Sequence[StepValue], slope: float) -> float:
    values = [value - slope * step for step, value in samples]
    # Few values can lie close together by chance. The factor approximates Student's t.
    return stdev(values) * (1 + 3 / len(values)) if len(values) >= _LEAST else math.inf


def _drift(samples: Sequence[StepValue], slope: float) -> float:
    """Return the standard error that the means of consecutive stretches give."""
    if len(samples) < 2 * STRETCHES:
        return 0.0
    values = [value - slope * step for step, value in samples]
    ends = [n * len(values) // STRETCHES for n in range(STRETCHES + 1)]
    return stdev(fmean(values[i:j]) for i, j in pairwise(ends)) / math.sqrt(STRETCHES)


def _level(samples: Sequence[StepValue], slope: float, step: float) -> float:
    """Return the loss at `step`, as a trimmed mean: one bad batch is no regression."""
    values = sorted(value + slope * (step - at) for at, value in samples)
    cut = max(len(values) // 5, len(values) >= _LEAST)
    return fmean(values[cut : len(values) - cut])


def levels(a: LossCurve, b: LossCurve) -> list[Levels]:
    """Compare the last steps that both runs reached, and then ever fewer, to catch a late jump."""
    is_long = min(len(a.last_values), len(b.last_values)) >= _ENOUGH_LAST_VALUES
    uses_extremes = not is_long and a.extremes and b.extremes
    runs = [sorted(each.extremes if uses_extremes else each.last_values) for each in (a, b)]
    if not all(runs):
        return []
    last = min(run[-1].step for run in runs)
    runs = [_within(run, 0, last) for run in runs]
    runs = [run[:: -math.ceil(len(run) / _MAX_SAMPLES) or -1][::-1] for run in runs]
    for share in _SHARES:
        first = math.floor(last * (1 - share))
        tails = [_within(run, first, last) for run in runs]
        if min(map(len, tails)) >= _ENOUGH:
            break
    if not all(tails):
        return []
    # Scatter is measured around the trend. The trend is that of the calmer run, which has no jump.
    slopes = list(map(_slope, tails))
    scatters = list(map(_scatter, tails, slopes))
    slope = slopes[scatters.index(min(scatters))]
    better = min((0, 1), key=lambda run: median(value for _, value in tails[run]))
    earlier = _within(runs[better], first - _BEHIND * last, (1 - _BEHIND) * last) or tails[better]
    progress = median(v for _, v in earlier) - median(v for _, v in tails[better])

    def since(start: float, caution: float) -> Levels:
        parts = [_within(tail, start, last) for tail in tails]
        middle, found = fmean(step for part in parts for step, _ in part), []
        for part, scatter in zip(parts, scatters, strict=True):
            error = max(scatter / math.sqrt(min(len(part), _MAX_INDEPENDENT)), _drift(part, slope))
            found.append(Estimate(_level(part, slope, middle), caution * error))
        return Levels(math.floor(start), round(last), found[0], found[1], max(progress, 0.0))

    # Each further look is a further chance of a false alarm, so it takes twice the difference.
    starts = (min(tail[-count:][0].step for tail in tails) for count in (_ENOUGH, _LEAST))
    return [since(first, 1), *(since(start, 2) for start in starts)]

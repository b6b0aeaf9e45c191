"""A mean, and how far it may be off through chance alone."""

import math
from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean, stdev
from typing import NamedTuple

from rankscope._base.histogram import quantile
from rankscope._base.records import Distribution
from rankscope._report.reading.moments import CallTime

# A process's slowest few calls are left out: they compile, or fill caches.
_WARM_UP_CALLS = 3
_LEAST_CALLS = 5
_FASTEST_SHARE = 0.05
_MAX_ERROR_RATIO = 2
# Neighbouring steps are correlated, so a long run counts as only this many independent stretches.
STRETCHES, _LEAST_STRETCHES = 8, 3


class Estimate(NamedTuple):
    value: float
    error: float
    """The standard error. Infinite if there are too few values to tell."""
    fastest: float | None = None
    """For a timing, the 5th percentile: what a call takes when nothing disturbs it."""


def _buckets(calls: Distribution) -> list[tuple[float, int]]:
    """Return each bucket's middle and count, in ascending order."""
    counts = calls.positive.counts
    if calls.bounds is None:
        indexes = range(calls.positive.offset, calls.positive.offset + len(counts))
        middles = [2 ** ((index + 0.5) / 2**calls.scale) for index in indexes]
    else:
        edges = [min(max(edge, calls.min), calls.max) for edge in (0, *calls.bounds, math.inf)]
        middles = [(low + high) / 2 for low, high in pairwise(edges)]
    return [(0.0, calls.zeros), *zip(middles, counts, strict=False)]


def _without_warm_up(calls: Distribution) -> tuple[int, float, float]:
    """Return the count, mean and variance of one process's calls, without the slowest few."""
    left, kept = min(_WARM_UP_CALLS, calls.total // _LEAST_CALLS), []
    cut: list[float] = []
    for middle, count in reversed(_buckets(calls)):
        taken = min(left, count)
        left, cut = left - taken, cut + [middle] * taken
        kept.append((middle, count - taken))
    number = sum(count for _, count in kept)
    if not number:
        return 0, 0.0, 0.0
    rough = sum(middle * count for middle, count in kept)
    # A bucket's middle is up to 2% off. So if the calls that were cut took less time than the rest,
    # their estimate is subtracted from the exact sum.
    others = sum(cut[1:])
    mean = (calls.sum - others - calls.max * bool(cut) if others < rough else rough) / number
    return number, mean, sum(n * (middle - rough / number) ** 2 for middle, n in kept) / number


def _drift(course: Sequence[CallTime]) -> float:
    """Return the standard error that the means of consecutive stretches of one run give."""
    points = list({at.calls: at for at in course}.values())[1:]  # The first includes the warm-up.
    stretches = min(len(points) - 1, STRETCHES)
    if stretches < _LEAST_STRETCHES:
        return 0.0
    ends = [points[round(n * (len(points) - 1) / stretches)] for n in range(stretches + 1)]
    means = [(b.total_s - a.total_s) / (b.calls - a.calls) for a, b in pairwise(ends)]
    return stdev(means) / math.sqrt(stretches)


def of_timing(
    processes: Sequence[Distribution], courses: Sequence[Sequence[CallTime]]
) -> Estimate | None:
    """Estimate a mean duration. Ranks run in step, so more ranks do not shrink its error."""
    parts = [part for calls in processes if (part := _without_warm_up(calls))[0]]
    if not parts:
        return None
    number = sum(count for count, _, _ in parts)
    mean = sum(count * each for count, each, _ in parts) / number
    variance = sum(count * each for count, _, each in parts) / number
    most = max(count for count, _, _ in parts)
    if max(calls.total for calls in processes) < _LEAST_CALLS:
        return Estimate(mean, math.inf)
    drift = fmean(map(_drift, courses)) if courses else 0.0
    fastest = fmean(quantile(calls, _FASTEST_SHARE) for calls in processes)
    return Estimate(mean, max(math.sqrt(variance / most), drift), fastest)


def error_of_difference(a: Estimate, b: Estimate) -> float:
    """Combine two standard errors, counting the larger as at most twice the smaller.

    Runs of one program scatter alike. Without the limit, a loss that jumps, or steps that slow down
    halfway, would pass as noise because of the scatter that they cause.
    """
    calmer, wilder = sorted((a.error, b.error))
    return math.hypot(
        calmer, wilder if math.isinf(wilder) else min(wilder, _MAX_ERROR_RATIO * calmer)
    )

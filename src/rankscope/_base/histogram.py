"""Histograms that take values in sorted batches, with one binary search per occupied bucket."""

import math
import sys
from bisect import bisect_right
from collections.abc import Sequence

from rankscope._base.records import Buckets, Distribution, Exemplar

# Each bucket is 4.4% wider than the one before. Buckets are merged if the values span more than six
# orders of magnitude.
SCALE = 4
MAX_BUCKETS = 320
_PER_OCTAVE = 2**SCALE

SECONDS_BOUNDS = tuple(
    round(step * 10.0**power, 6) for power in range(-4, 4) for step in (1, 2.5, 5)
)
DEFAULT_BOUNDS = (0, 5, 10, 25, 50, 75, 100, 250, 500, 750, 1000, 2500, 5000, 7500, 10000)


def add_up(total: float, values: Sequence[float]) -> float:
    """Add values to a total. It stops at the largest float, since infinity would be permanent."""
    try:
        total += sum(values)
    except OverflowError:  # The sum of the integers is too large for a float.
        total += sum(map(float, values))
    if -sys.float_info.max <= total <= sys.float_info.max:
        return total
    return -sys.float_info.max if total < 0 else sys.float_info.max


def _count_into(buckets: dict[int, int], values: Sequence[float], start: int) -> None:
    while start < len(values):
        index = math.ceil(math.log2(values[start]) * _PER_OCTAVE) - 1
        power = (index + 1) / _PER_OCTAVE
        end = bisect_right(values, 2**power if power < 1024 else math.inf, start + 1)
        buckets[index] = buckets.get(index, 0) + end - start
        start = end


def _merges_needed(buckets: dict[int, int]) -> int:
    merges = 0
    if buckets:
        low, high = min(buckets), max(buckets)
        while (high >> merges) - (low >> merges) >= MAX_BUCKETS:
            merges += 1
    return merges


def _dense(buckets: dict[int, int], merges: int) -> Buckets:
    if not buckets:
        return Buckets(0, ())
    offset = min(buckets) >> merges
    counts = [0] * ((max(buckets) >> merges) - offset + 1)
    for index, count in buckets.items():
        counts[(index >> merges) - offset] += count
    return Buckets(offset, counts)


class Histogram:
    """A histogram with exponential buckets, or with explicit ones if `bounds` is given."""

    def __init__(self, bounds: Sequence[float] | None = None) -> None:
        self.count = 0
        self.sum = 0.0
        self._min = math.inf
        self._max = -math.inf
        self._bounds = bounds
        self._positive: dict[int, int] = {}
        self._negative: dict[int, int] = {}
        self._zeros = 0

    def add(self, values: Sequence[float]) -> None:
        """Add finite values, given in ascending order."""
        self.count += len(values)
        self.sum = add_up(self.sum, values)
        self._min = min(self._min, values[0])
        self._max = max(self._max, values[-1])
        if self._bounds is not None:
            start = 0
            for index, bound in enumerate((*self._bounds, math.inf)):
                end = bisect_right(values, bound, start)
                self._positive[index] = self._positive.get(index, 0) + end - start
                start = end
            return
        first_positive = bisect_right(values, 0)
        if first_positive:
            magnitudes = [-value for value in reversed(values[:first_positive])]
            zeros = bisect_right(magnitudes, 0)
            self._zeros += zeros
            _count_into(self._negative, magnitudes, zeros)
        _count_into(self._positive, values, first_positive)

    def read(self, exemplars: Sequence[Exemplar] = ()) -> Distribution:
        merges = max(_merges_needed(self._positive), _merges_needed(self._negative))
        return Distribution(
            self.count,
            self.sum,
            float(self._min),
            float(self._max),
            _dense(self._positive, merges),
            _dense(self._negative, merges),
            self._zeros,
            SCALE - merges,
            self._bounds,
            exemplars,
        )


def quantile(reading: Distribution, share: float) -> float:
    """Estimate the value below which `share` of the values lie, to within half a bucket."""
    if reading.bounds is not None:
        edges = [reading.min, *reading.bounds, reading.max]
        buckets = [
            ((edges[i] + edges[i + 1]) / 2, count)
            for i, count in enumerate(reading.positive.counts)
        ]
    else:

        def middles(side: Buckets) -> list[tuple[float, int]]:
            return [
                (2 ** min((index + 0.5) / 2**reading.scale, 1023), count)
                for index, count in enumerate(side.counts, side.offset)
            ]

        below_zero = [(-middle, count) for middle, count in reversed(middles(reading.negative))]
        buckets = [*below_zero, (0.0, reading.zeros), *middles(reading.positive)]
    remaining = share * reading.total
    for middle, count in buckets:
        remaining -= count
        if count and remaining <= 0:
            return min(max(middle, reading.min), reading.max)
    return reading.max


def merge(first: Distribution, second: Distribution) -> Distribution:
    """Combine two histograms into one."""
    scale = min(first.scale, second.scale)

    def side(field: str) -> Buckets:
        buckets: dict[int, int] = {}
        for reading in (first, second):
            offset, counts = getattr(reading, field)
            for index, count in enumerate(counts, offset):
                merged = index >> (reading.scale - scale)
                buckets[merged] = buckets.get(merged, 0) + count
        return _dense(buckets, 0)

    if first.bounds != second.bounds:  # The settings changed between two processes.
        return max(first, second, key=lambda reading: reading.total)
    return Distribution(
        first.total + second.total,
        add_up(first.sum, [second.sum]),
        min(first.min, second.min),
        max(first.max, second.max),
        side("positive"),
        side("negative"),
        first.zeros + second.zeros,
        scale,
        first.bounds,
    )

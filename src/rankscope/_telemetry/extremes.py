"""Keeping a gauge's lowest and highest value in each short period between two exports.

They are exported as exemplars, so that a curve shows the spikes that the last value would hide.
"""

from collections.abc import Sequence
from functools import reduce
from itertools import groupby
from typing import NamedTuple

from rankscope._base.records import NO_SPAN, Exemplar

# A period lasts 1/64 of the gauge's age. A short job thus gets a detailed curve, and after some
# minutes each export carries only two extra values.
_PERIODS_IN_AGE = 64
_MAX_PERIODS = 128
_OUTLINE_PERIODS, _SHORTEST_OUTLINE_NS = 16, 60 * 10**9


class _Period(NamedTuple):
    start_ns: int
    lowest: Exemplar
    highest: Exemplar

    def joined(self, later: "_Period") -> "_Period":
        lowest = min(self.lowest, later.lowest, key=lambda each: each.value)
        highest = max(self.highest, later.highest, key=lambda each: each.value)
        return _Period(self.start_ns, lowest, highest)


class ValueBatch(NamedTuple):
    """Values recorded between two times.

    They have no time stamps, so they count as evenly spread.
    """

    values: Sequence[float]
    since_ns: int
    until_ns: int
    ordered: Sequence[float] | None = None
    """The same values in ascending order, if a histogram needed them sorted anyway."""

    def period(self, start: int, end: int) -> _Period:
        values = self.values[start:end]
        if self.ordered and len(values) == len(self.ordered):
            ends = self.ordered[0], self.ordered[-1]
        else:
            ends = min(values), max(values)
        lowest, highest = (
            Exemplar(self._time(start + values.index(value) + 1), float(value), NO_SPAN)
            for value in ends
        )
        return _Period(self._time(start), lowest, highest)

    def _time(self, count: int) -> int:
        return self.since_ns + (self.until_ns - self.since_ns) * count // len(self.values)


class Extremes:
    """The extremes of one gauge since its last export."""

    def __init__(self, start_ns: int) -> None:
        self._start_ns = start_ns
        self.periods: list[_Period] = []

    def add(self, batch: ValueBatch, shortest_ns: int) -> None:
        width = max((batch.until_ns - self._start_ns) // _PERIODS_IN_AGE, shortest_ns)
        periods, count = self.periods, len(batch.values)
        parts = min(max((batch.until_ns - batch.since_ns) // width, 1), count)
        for part in range(parts):
            period = batch.period(count * part // parts, count * (part + 1) // parts)
            if periods and period.start_ns - periods[-1].start_ns < width:
                periods[-1] = periods[-1].joined(period)
            else:
                periods.append(period)
        while len(periods) > _MAX_PERIODS:
            pairs = zip(periods[:-1:2], periods[1::2], strict=True)
            periods[: len(periods) // 2 * 2] = [first.joined(second) for first, second in pairs]

    def read(self) -> list[Exemplar]:
        return _exemplars(self.periods)


class Outline:
    """The extremes of a gauge's whole life, in at most 16 periods of equal length."""

    def __init__(self, start_ns: int) -> None:
        self._start_ns, self._width_ns = start_ns, _SHORTEST_OUTLINE_NS
        self._periods: list[_Period] = []

    def add(self, periods: Sequence[_Period]) -> None:
        while periods[-1].start_ns - self._start_ns >= _OUTLINE_PERIODS * self._width_ns:
            self._width_ns *= 2
        alike = groupby(
            [*self._periods, *periods],
            lambda period: (period.start_ns - self._start_ns) // self._width_ns,
        )
        self._periods = [reduce(_Period.joined, group) for _, group in alike]

    def read(self) -> list[Exemplar]:
        return _exemplars(self._periods)


def _exemplars(periods: Sequence[_Period]) -> list[Exemplar]:
    return sorted({each for period in periods for each in period[1:]})

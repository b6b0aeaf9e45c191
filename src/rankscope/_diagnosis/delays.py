"""When a rank began to lose time, when it stopped, and how much it lost.

A rank reports running totals at the edges of its windows. What it needed in a window, beyond a
baseline, is that window's excess. A delay begins and ends inside a window, and the excess of that
window, divided by the lag, says how many of its steps were late.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

from rankscope._model.codec import replace
from rankscope._model.evidence import Rank
from rankscope._model.finding import Finding
from rankscope._model.parts.timing import StepTotals, Tally, Timing

_RECENT_S = 2.0
# Two delays that are this far apart are not the same one.
GAP_S = 12.0

Baseline = Callable[[int, int], float]
"""The own time that a step would take with no delay, between the two given step counts."""


class History(NamedTuple):
    """One rank's totals, oldest first. The older they are, the farther apart."""

    totals: Sequence[StepTotals]
    origin: float
    """The time at which `elapsed_s` was 0."""

    @staticmethod
    def of(rank: Rank) -> "History | None":
        stretches = timing.stretches.values() if (timing := rank.part(Timing)) else ()
        totals = sorted({each for stretch in stretches for each in stretch.totals})
        if len(totals) < 2:
            return None
        return History(totals, next(iter(stretches)).totals_at - totals[-1].elapsed_s)

    @property
    def last_step_at(self) -> float:
        return self.origin + self.totals[-1].elapsed_s

    def own_s(self, since: int, until: int) -> float:
        """The mean for a step, in the windows that overlap these steps or are nearest to them."""
        steps = [each.steps for each in self.totals]
        start = min(max(bisect_right(steps, since) - 1, 0), len(steps) - 2)
        end = min(max(bisect_left(steps, until), start + 1), len(steps) - 1)
        first, last = self.totals[start], self.totals[end]
        return (last.own_s - first.own_s) / (last.steps - first.steps)

    def recent_own_s(self) -> float:
        last = self.totals[-1]
        older = (t for t in reversed(self.totals) if t.elapsed_s <= last.elapsed_s - _RECENT_S)
        return self.own_s(next(older, self.totals[0]).steps, last.steps)


class _Interval(NamedTuple):
    start: StepTotals
    end: StepTotals
    excess_s: float

    @property
    def steps(self) -> int:
        return self.end.steps - self.start.steps

    def is_late(self, lag_s: float) -> bool:
        return self.excess_s >= self.steps * lag_s / 2

    def late_part(self, lag_s: float) -> tuple[float, float]:
        """If the delay began or ended in it: how many steps were late, and how long they took."""
        steps = min(max(self.excess_s / lag_s, 0.0), self.steps)
        usual_s = (self.end.elapsed_s - self.start.elapsed_s - self.excess_s) / self.steps
        return steps, steps * usual_s + max(self.excess_s, 0.0)


def _windows(totals: Sequence[StepTotals], baseline: Baseline) -> list[_Interval]:
    return [
        _Interval(a, b, b.own_s - a.own_s - (b.steps - a.steps) * baseline(a.steps, b.steps))
        for a, b in pairwise(totals)
    ]


def _joined(windows: Sequence[_Interval]) -> _Interval:
    return _Interval(windows[0].start, windows[-1].end, sum(each.excess_s for each in windows))


class Delay(NamedTuple):
    tally: Tally
    steps: float
    cost_s: float
    ended_at: float | None

    @property
    def lag_s(self) -> float:
        return self.cost_s / self.steps

    def applied_to(self, finding: Finding, rank: Rank) -> Finding:
        """The finding with this delay's period and cost. With no optimizer, it gets no steps."""
        first, has_steps = self.tally.first_step, bool(rank.steps)
        last = round(first + self.steps) - 1
        return replace(
            finding,
            began_at=self.tally.began_at,
            ended_at=self.ended_at,
            step=rank.step_number(round(first)) if has_steps else None,
            last_step=rank.step_number(last) if has_steps and self.ended_at else None,
            cost_s=self.cost_s,
        )


def is_of_earlier_trial(finding: Finding, rank: Rank) -> bool:
    return (finding.trial or 0) != rank.trial


def trace_back(history: History, baseline: Baseline, lag_s: float, gap_s: float) -> Tally | None:
    """Find where a delay of about `lag_s` a step began. A gap of `gap_s` ends the search."""
    windows = _windows(history.totals, baseline)
    late = [index for index, window in enumerate(windows) if window.is_late(lag_s)]
    if not late:
        return None
    first, best_s, balance_s = late[-1], -math.inf, 0.0
    for index in range(late[-1], -1, -1):
        if windows[first].start.elapsed_s - windows[index].end.elapsed_s >= gap_s:
            break
        balance_s += windows[index].excess_s - windows[index].steps * lag_s / 2
        if balance_s >= best_s:
            first, best_s = index, balance_s
    if inner := windows[first + 1 : late[-1]]:  # These were late from end to end.
        lag_s = max(_joined(inner).excess_s / _joined(inner).steps, lag_s / 2)
    edge = _joined(windows[max(first - 1, 0) : first + 1])
    edge = edge if edge.excess_s > windows[first].excess_s / 2 else windows[first]
    steps, took_s = edge.late_part(lag_s)
    follows_warm_up = edge.start.own_s == 0
    if follows_warm_up and steps >= 0.85 * edge.steps:  # Then it was late during the warm-up too.
        cost_s = edge.excess_s + lag_s * edge.start.steps
        return Tally(history.origin - took_s / steps, 0, edge.end, cost_s)
    began_at = history.origin + edge.end.elapsed_s - took_s
    return Tally(began_at, edge.end.steps - steps, edge.end, edge.excess_s)


def follow(tally: Tally, history: History, baseline: Baseline, lag_s: float = math.inf) -> Delay:
    """The delay so far. `lag_s` is the rank's present lag, in case that has become smaller."""
    lag_s = min(lag_s, tally.lag_s)
    newer = [each for each in history.totals if each.steps > tally.counted.steps]
    windows = _windows([tally.counted, *newer], baseline)
    # One short window can look late by chance, so it must also be late when joined to the last.
    last = max(
        (
            index
            for index, window in enumerate(windows)
            if window.is_late(lag_s)
            and _joined(windows[max(index - 1, 0) : index + 1]).is_late(lag_s)
        ),
        default=0,
    )
    if settled := windows[:last]:
        cost_s = tally.cost_s + _joined(settled).excess_s
        tally = replace(tally, counted=settled[-1].end, cost_s=max(cost_s, tally.cost_s))
    steps = tally.counted.steps - tally.first_step
    if not windows:
        return Delay(tally, steps, tally.cost_s, None)
    edge, after = _joined(windows[last : last + 2]), windows[last + 1 :]
    late_steps, took_s = edge.late_part(tally.lag_s)
    ended_at = history.origin + edge.start.elapsed_s + took_s
    if after and history.last_step_at - ended_at >= _RECENT_S:
        return Delay(tally, steps + late_steps, tally.cost_s + max(edge.excess_s, 0.0), ended_at)
    rest = _joined(windows[last:])
    late_steps = rest.late_part(lag_s)[0]
    return Delay(tally, steps + late_steps, tally.cost_s + max(rest.excess_s, 0.0), None)

"""Which rank the others keep waiting for.

Every rank spends some share of its time inside collectives. The late one spends the least, and
the difference is how late it is. Each share is measured on the rank's own clock, so it does not
matter how far apart the hosts' clocks are.
"""

import math
from collections.abc import Sequence
from statistics import fmean, median, median_high
from typing import NamedTuple

from rankscope._base.text import seconds

WINDOW_SAMPLES = 100
MAX_WINDOWS = 12
MIN_WINDOWS = 3
MIN_SHARE = 0.10
# Standard errors. So many that ten thousand ranks give no alarm by chance.
_SIGNIFICANCE = 5
_MIN_LAG_S = 0.001


class Pace(NamedTuple):
    """One rank's recent past."""

    rank: int
    host: str
    shares: Sequence[float]
    """The share of each window, oldest first, that it spent inside collectives."""
    step_s: float
    functions: dict[str, float]
    """Seconds per step in its costliest `@prof` functions."""


class Straggler(NamedTuple):
    rank: int
    host: str
    lag_s: float
    share: float
    function: str | None

    @property
    def summary(self) -> str:
        where = f", and loses the time in {self.function}" if self.function else ""
        return (
            f"rank {self.rank} on host {self.host} is {seconds(self.lag_s)} late "
            f"each step ({self.share:.0%} of the step){where}"
        )


def usual_share(paces: Sequence[Pace]) -> float | None:
    """How much of its time a rank that is on time spends waiting."""
    return median_high(fmean(pace.shares) for pace in paces) if len(paces) > 1 else None


def lag_of(pace: Pace, usual: float) -> float:
    return max(usual - fmean(pace.shares), 0.0) * pace.step_s


def find_stragglers(paces: Sequence[Pace], known: Sequence[int] = ()) -> list[Straggler]:
    """The steadily late ranks, worst first. Those already `known` get less benefit of the doubt."""
    paces = [pace for pace in paces if len(pace.shares) >= MIN_WINDOWS]
    usual = usual_share(paces)
    if usual is None:
        return []
    lately = median_high(fmean(pace.shares[-MIN_WINDOWS:]) for pace in paces)
    found = []
    for pace in paces:
        gap = usual - fmean(pace.shares)
        pooled = usual - gap / 2
        noise = math.sqrt(2 * pooled * (1 - pooled) / (WINDOW_SAMPLES * len(pace.shares)))
        if pace.rank in known:
            late = lately - fmean(pace.shares[-MIN_WINDOWS:]) >= MIN_SHARE / 3
        else:
            steady = all(lately - share >= MIN_SHARE / 2 for share in pace.shares[-MIN_WINDOWS:])
            late = steady and gap >= max(MIN_SHARE, _SIGNIFICANCE * noise)
        if late and (lag := lag_of(pace, usual)) >= _MIN_LAG_S:
            found.append(
                Straggler(pace.rank, pace.host, lag, gap, _slow_function(pace, paces, lag))
            )
    return sorted(found, key=lambda straggler: -straggler.lag_s)


def _slow_function(late: Pace, paces: Sequence[Pace], lag: float) -> str | None:
    """The innermost function that accounts for at least half of the lag."""
    others = [pace for pace in paces if pace is not late]
    explaining = {
        name: spent
        for name, spent in late.functions.items()
        if spent - median(pace.functions.get(name, 0.0) for pace in others) >= lag / 2
    }
    return min(explaining, key=explaining.__getitem__, default=None)

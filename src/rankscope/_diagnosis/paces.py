"""Which ranks take longer than the others, and what the job would gain if they did not.

A rank's own time is its step less its waiting for peers. Each is measured on the rank's own clock,
so it does not matter how far apart the hosts' clocks are.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate, chain
from statistics import fmean, median, median_low, stdev
from typing import NamedTuple

from rankscope._diagnosis.delays import History
from rankscope._model.evidence import Evidence, Rank
from rankscope._model.parts.timing import Stretch, Timing

MIN_WINDOWS, _ALL_WINDOWS = 6, 12
MIN_SHARE, MIN_LAG_S = 0.08, 0.002
# A lag must be this many standard errors, so that a job of weeks gives no alarm by chance.
_SIGNIFICANCE = 5
# Ranks whose steps differ in length by more than this factor are not compared.
_OTHER_PACE = 1.5


class RankPace(NamedTuple):
    rank: Rank
    timing: Timing
    stretch: Stretch
    hidden_s: float = 0.0
    """Its extra work that fits into a pipeline's bubble, and so delays nobody."""

    @property
    def step_s(self) -> float:
        return sum(self.stretch.phases_s) + self.stretch.waiting_s

    @property
    def least_lag_s(self) -> float:
        """The smallest lag worth reporting. Waits count as at most half of the step."""
        return max(MIN_SHARE * max(sum(self.stretch.phases_s), self.step_s / 2), MIN_LAG_S)

    @property
    def mean_own_s(self) -> float:
        """The mean over steps. A mean over windows would give slow steps more weight."""
        return sum(self.stretch.phases_s) - self.hidden_s

    def own_s(self, windows: int = 0) -> float:
        return fmean(self.stretch.own_s[-windows:]) - self.hidden_s

    def floor_s(self, windows: int = 0) -> float:
        """Its step time if no peer held it up: its own time, or else its loader's."""
        return max(self.own_s(windows), self.stretch.loader_s or 0.0)

    def highest_floor_s(self, windows: int) -> float:
        loader_s = (self.stretch.loader_s or 0.0) + self.stretch.loader_error_s
        return max(self.own_s(windows), loader_s)


class Late(NamedTuple):
    pace: RankPace
    peers: Sequence[RankPace]
    """Those that are on time."""
    scale: int
    gain_s: float
    """What each step would gain if no rank were late."""
    together: int
    """How many ranks are late."""
    is_steady: bool


def scales(evidence: Evidence) -> dict[int, list[RankPace]]:
    """For each window length, shortest first, the ranks that have enough such windows."""
    found: dict[int, list[RankPace]] = {}
    for rank in evidence.ranks:
        if (timing := rank.part(Timing)) and rank.condition != "exited":
            for size, stretch in timing.stretches.items():
                if len(stretch.own_s) >= MIN_WINDOWS:
                    found.setdefault(size, []).append(RankPace(rank, timing, stretch))
    return {size: _less_bubbles(paces) for size, paces in sorted(found.items())}


def _less_bubbles(paces: list[RankPace]) -> list[RankPace]:
    """Between steps, a stage idles for one microbatch's passes in each of the stages before it."""
    by_rank: dict[int | None, RankPace] = {pace.rank.rank: pace for pace in paces}

    def adjusted(pace: RankPace) -> RankPace:
        first, idle_s, seen = pace, 0.0, {pace.rank.rank}
        while (before := by_rank.get(first.timing.upstream)) and before.rank.rank not in seen:
            first, phases = before, before.stretch.phases_s
            idle_s += (phases.forward + phases.backward) / max(first.timing.passes, 1)
            seen.add(first.rank.rank)
        if not idle_s:
            return pace
        more = _between_passes_s(pace) - _between_passes_s(first)
        return pace._replace(hidden_s=min(max(more, 0.0), idle_s))

    return list(map(adjusted, paces))


def _between_passes_s(pace: RankPace) -> float:
    data, _, _, optimizer, other = pace.stretch.phases_s
    return data + optimizer + other


def steps_done(rank: Rank) -> int:
    """Its optimizer's steps, or else the iterations of its loop."""
    return rank.steps or (timing.iterations if (timing := rank.part(Timing)) else 0)


def latest_own_s(rank: Rank) -> float | None:
    history = History.of(rank)
    return history.recent_own_s() if history else None


def usual_own_s(evidence: Evidence) -> float | None:
    """How long a rank that is on time works on a step."""
    found = [own for rank in evidence.ranks if (own := latest_own_s(rank)) is not None]
    return median_low(found) if len(found) > 1 else None


def in_lockstep(paces: Sequence[RankPace]) -> list[list[RankPace]]:
    """Group ranks by their step time. Those that wait for one another have the same."""
    found: list[list[RankPace]] = []
    for pace in sorted(paces, key=lambda pace: pace.stretch.period_s):
        if not found or pace.stretch.period_s > _OTHER_PACE * found[-1][-1].stretch.period_s:
            found.append([])
        found[-1].append(pace)
    return found


def late_ranks(evidence: Evidence) -> list[Late]:
    """Worst first. If a rank is late at several window lengths, the first steady result counts."""
    found: dict[int, Late] = {}
    roles = [{rank.rank for rank, _ in role} for role in evidence.by_role(Timing)]
    for scale, paces in evidence.derive(scales).items():
        alike = ([pace for pace in paces if pace.rank.rank in role] for role in roles)
        for group in chain.from_iterable(map(in_lockstep, alike)):
            for late in (*_late(group, scale, MIN_WINDOWS), *_late(group, scale, 0)):
                known = found.get(late.pace.rank.rank)
                if known is None or late.is_steady > known.is_steady:
                    found[late.pace.rank.rank] = late
    return sorted(found.values(), key=lambda late: -late.gain_s)


def _late(group: Sequence[RankPace], scale: int, windows: int) -> Iterator[Late]:
    """The slowest ranks, up to half of all, if they are clearly slower than every other."""
    ordered = sorted(group, key=lambda pace: -pace.own_s(windows))
    floors = list(accumulate((p.highest_floor_s(windows) for p in reversed(ordered)), max))[::-1]
    for count in range(len(ordered) // 2, 0, -1):
        last = ordered[count - 1]
        if last.own_s(windows) - floors[count] >= last.least_lag_s:
            break
    else:
        return
    peers = ordered[count:]
    floor = max(pace.floor_s(windows) for pace in peers)
    usual = median(pace.mean_own_s for pace in peers)
    waited = median(pace.stretch.waiting_s for pace in peers)
    noise = median(pace.stretch.noise_s for pace in peers)
    knows_loaders = any(pace.stretch.loader_s is not None for pace in peers)
    for pace in ordered[:count]:
        excess = pace.mean_own_s - usual
        is_waited_for = waited - pace.stretch.waiting_s >= excess / 2
        # Its peers' loaders may be just as slow, and hide that by prefetching while they wait.
        may_be_input = pace.timing.has_queue and pace.stretch.phases_s.data >= excess / 2
        if is_waited_for and (knows_loaders or not may_be_input):
            lags = [own - pace.hidden_s - floor for own in pace.stretch.own_s[-windows:]]
            yield Late(pace, peers, scale, fmean(lags), count, _is_steady(lags, noise, pace))


def _is_steady(lags: Sequence[float], peers_noise_s: float, pace: RankPace) -> bool:
    """It is late in each third of the time. Repeated bursts pass this, and one pause does not."""
    third, mean = len(lags) // 3, fmean(lags)
    thirds = (lags[:third], lags[third:-third], lags[-third:])
    noise_s = math.hypot(max(stdev(lags), pace.stretch.noise_s), peers_noise_s)
    # The fewer the windows, the less is known of the noise.
    needed = _SIGNIFICANCE * _ALL_WINDOWS / len(pace.stretch.own_s)
    least = max(pace.least_lag_s / 2, mean / 3)
    is_significant = mean >= needed * noise_s / math.sqrt(len(lags))
    return is_significant and all(fmean(each) >= least for each in thirds)

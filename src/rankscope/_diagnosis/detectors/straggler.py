"""Which rank the others keep waiting for.

Every rank spends some share of its time inside collectives. The late one spends the least, and
the difference is how late it is. Each share is measured on the rank's own clock, so it does not
matter how far apart the hosts' clocks are.
"""

import math
from collections.abc import Container, Sequence
from statistics import fmean, median, median_high
from typing import NamedTuple

from rankscope._base.status import WINDOW_SAMPLES
from rankscope._base.text import seconds
from rankscope._diagnosis.evidence import Evidence
from rankscope._diagnosis.finding import Finding

MIN_WINDOWS = 3
MIN_SHARE = 0.10
# Standard errors. So many that ten thousand ranks give no alarm by chance.
_SIGNIFICANCE = 5
_MIN_LAG_S = 0.001
_MAX_STRAGGLERS = 8
_OTHER_PACE = 1.5


class _Pace(NamedTuple):
    rank: int
    shares: Sequence[float]
    step_s: float
    functions: dict[str, float]


def _paces(evidence: Evidence) -> list[_Pace]:
    return [
        _Pace(rank.rank, pace["shares"], pace["step_s"], pace["functions"])
        for rank in evidence.ranks
        if (pace := rank.parts.get("pace")) and rank.condition != "exited"
    ]


def _usual_share(paces: Sequence[_Pace]) -> float | None:
    return median_high(fmean(pace.shares) for pace in paces) if len(paces) > 1 else None


def usual_share(evidence: Evidence) -> float | None:
    """How much of its time a rank that is on time spends waiting."""
    return _usual_share(_paces(evidence))


def lag_of(shares: Sequence[float], step_s: float, usual: float) -> float:
    return max(usual - fmean(shares), 0.0) * step_s


def _in_lockstep(paces: Sequence[_Pace]) -> list[list[_Pace]]:
    """Ranks that wait for one another take equally long over a step. Only they can be compared."""
    found: list[list[_Pace]] = []
    for pace in sorted(paces, key=lambda pace: pace.step_s):
        if not found or pace.step_s > _OTHER_PACE * found[-1][-1].step_s:
            found.append([])
        found[-1].append(pace)
    return found


def detect(evidence: Evidence) -> list[Finding]:
    """The steadily late ranks, worst first. One that is known gets less benefit of the doubt."""
    known = {finding.ranks[0]: finding for finding in evidence.open("straggler")}
    paces = [pace for pace in _paces(evidence) if len(pace.shares) >= MIN_WINDOWS]
    if len(paces) < 2 or evidence.final:
        return list(known.values())
    late = [(*each, peers) for peers in _in_lockstep(paces) for each in _late(peers, known)]
    late.sort(key=lambda each: -each[0])
    return [
        known.get(pace.rank) or _finding(evidence, pace, peers, lag, gap)
        for lag, gap, pace, peers in late[:_MAX_STRAGGLERS]
    ]


def _late(paces: Sequence[_Pace], known: Container[int]) -> list[tuple[float, float, _Pace]]:
    """Each late rank's lag, in seconds and as a share of the step."""
    if (usual := _usual_share(paces)) is None:
        return []
    lately = median_high(fmean(pace.shares[-MIN_WINDOWS:]) for pace in paces)
    late = []
    for pace in paces:
        gap = usual - fmean(pace.shares)
        pooled = usual - gap / 2
        noise = math.sqrt(2 * pooled * (1 - pooled) / (WINDOW_SAMPLES * len(pace.shares)))
        if pace.rank in known:
            is_late = lately - fmean(pace.shares[-MIN_WINDOWS:]) >= MIN_SHARE / 3
        else:
            steady = all(lately - share >= MIN_SHARE / 2 for share in pace.shares[-MIN_WINDOWS:])
            is_late = steady and gap >= max(MIN_SHARE, _SIGNIFICANCE * noise)
        if is_late and gap * pace.step_s >= _MIN_LAG_S:
            late.append((gap * pace.step_s, gap, pace))
    return late


def _finding(
    evidence: Evidence, pace: _Pace, paces: Sequence[_Pace], lag: float, share: float
) -> Finding:
    function = _slow_function(pace, paces, lag)
    where = f", and loses the time in {function}" if function else ""
    return Finding(
        "straggler",
        "warning",
        f"{evidence.by_rank[pace.rank].name} is {seconds(lag)} late each step "
        f"({share:.0%} of the step){where}",
        "Every other rank waits for it. Compare its data, its host's load and its GPU's clocks "
        "with theirs.",
        ranks=[pace.rank],
        evidence={"lag_s": lag, "share": share, "function": function},
        key=str(pace.rank),
    )


def _slow_function(late: _Pace, paces: Sequence[_Pace], lag: float) -> str | None:
    """The innermost function that accounts for at least half of the lag."""
    others = [pace for pace in paces if pace is not late]
    explaining = {
        name: spent
        for name, spent in late.functions.items()
        if spent - median(pace.functions.get(name, 0.0) for pace in others) >= lag / 2
    }
    return min(explaining, key=explaining.__getitem__, default=None)

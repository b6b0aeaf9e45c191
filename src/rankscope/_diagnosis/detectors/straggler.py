"""Which rank the others keep waiting for, why, and what that has cost."""

import math
from collections.abc import Callable
from itertools import islice
from statistics import median
from typing import NamedTuple

from rankscope._base import names
from rankscope._base.text import plural, seconds
from rankscope._diagnosis import delays, hotspots
from rankscope._diagnosis.delays import Baseline, Delay, History
from rankscope._diagnosis.paces import MIN_WINDOWS, Late, late_ranks
from rankscope._model.codec import replace
from rankscope._model.evidence import Evidence, Rank
from rankscope._model.finding import FaultCategory, Finding
from rankscope._model.parts.gpu import Gpu
from rankscope._model.parts.hotspots import Hotspot, RecentHotspots
from rankscope._model.parts.throughput import BatchSize
from rankscope._model.parts.timing import Comparison, Straggling, Stretch

_MAX_STRAGGLERS = 8
_SLOWER_CLOCK = 0.95
_MORE_DATA, _LEAST_BATCHES = 1.1, 4


class _Cause(NamedTuple):
    words: str
    advice: str
    category: FaultCategory = "unknown"


_CAUSES = {
    "gpu_throttled": _Cause(
        "because its GPU is throttled ({})",
        "Check that GPU's cooling and power limit, or leave its host out.",
        "hardware",
    ),
    "garbage_collection": _Cause(
        "in Python's garbage collection",
        "Call gc.freeze() once the long-lived objects exist, or collect on every rank at once.",
        "code",
    ),
    "cpu": _Cause(
        "while it waits for a CPU",
        "Look for other work on its host, and at its CPU limit and affinity.",
        "resource",
    ),
    "larger_batches": _Cause(
        "because it has {}",
        "Balance the batches across ranks: group samples by length, or pack them to one size.",
        "code",
    ),
    "function": _Cause("in {}", "Compare what that function is given there and on other ranks."),
    "data": _Cause("in loading data", "Compare its shard and its storage with the others'."),
    "other": _Cause(
        "outside the model, the loader and the optimizer",
        "Look for work that only this rank does. `@prof` on a suspect will name it.",
    ),
    "phase": _Cause(
        "in the {} phase",
        "Compare its batches, its part of the model and its GPU's clocks with the others'.",
    ),
    "unknown": _Cause("", "Compare its data, its host's load and its GPU's clocks with theirs."),
}


def _baseline(comparison: Comparison, peer: History) -> Baseline:
    return lambda *steps: max(peer.own_s(*steps), comparison.peer_loader_s) + comparison.hidden_s


def detect(evidence: Evidence) -> list[Finding]:
    """The steadily late ranks, worst first. A known one stays until it has long been on time."""
    known = {finding.ranks[0]: finding for finding in evidence.open("straggler")}
    late = [] if evidence.final else evidence.derive(late_ranks)
    steady = {each.pace.rank.rank: each for each in late if each.is_steady}
    followed = (_followed(finding, evidence, steady.get(rank)) for rank, finding in known.items())
    found = list(filter(None, followed))
    new = filter(None, (_finding(each) for rank, each in steady.items() if rank not in known))
    return found + list(islice(new, max(_MAX_STRAGGLERS - len(found), 0)))


def _finding(late: Late) -> Finding | None:
    pace, peer = late.pace, max(late.peers, key=lambda each: each.floor_s())
    window_s = pace.stretch.period_s * pace.stretch.steps / len(pace.stretch.own_s)
    comparison = Comparison(
        peer.rank.rank,
        peer.stretch.loader_s or 0.0,
        pace.hidden_s - peer.hidden_s,
        peer.floor_s() + pace.hidden_s + pace.stretch.waiting_s,
        max(MIN_WINDOWS * window_s, delays.GAP_S),
    )
    own, peers = History.of(pace.rank), History.of(peer.rank)
    if not (own and peers):
        return None
    baseline = _baseline(comparison, peers)
    if not (tally := delays.trace_back(own, baseline, late.gain_s, comparison.patience_s)):
        return None
    details = replace(_explain(late), comparison=comparison)
    found = Finding(
        "straggler",
        "warning",
        "",
        "",
        _CAUSES[details.cause].category,
        [pace.rank.rank],
        certain=True,
        key=str(pace.rank.rank),
    )
    return _measured(found, details, pace.rank, delays.follow(tally, own, baseline, late.gain_s))


def _followed(finding: Finding, evidence: Evidence, late: Late | None) -> Finding | None:
    """The finding with its figures brought up to date, or None once it has passed."""
    known = finding.details_as(Straggling)
    if not (known and known.tally and (comparison := known.comparison)):
        return finding
    pair = evidence.pick((finding.ranks[0], comparison.peer))
    if pair and delays.is_of_earlier_trial(finding, pair[0]):
        return None
    histories = list(filter(None, map(History.of, pair)))
    if len(histories) < 2:
        return finding  # There is no news of one of the two.
    own, baseline = histories[0], _baseline(comparison, histories[1])
    delay = delays.follow(known.tally, own, baseline, late.gain_s if late else math.inf)
    on_time_s = own.last_step_at - finding.ended_at if finding.ended_at and delay.ended_at else 0.0
    if on_time_s >= comparison.patience_s and not (late or evidence.final):
        return None
    if late and not known.hotspot:  # There may have been too few samples at first.
        known = replace(known, hotspot=_hotspot(late, known.cause))
    return _measured(finding, known, pair[0], delay)


def _measured(finding: Finding, known: Straggling, rank: Rank, delay: Delay) -> Finding:
    assert known.comparison
    share = delay.lag_s / (delay.lag_s + known.comparison.usual_step_s)
    details = replace(known, lag_s=delay.lag_s, share=share, cost_s=delay.cost_s, tally=delay.tally)
    measured = delay.applied_to(replace(finding, details=details), rank)
    advice = _CAUSES[details.cause].advice
    if details.hotspot and details.cause in ("other", "phase", "unknown"):
        advice = "Find why that line takes longer there than on the other ranks."
    summary = _summary(rank, measured, details)
    return replace(measured, summary=summary, advice=f"Other ranks wait for it. {advice}")


def _summary(rank: Rank, finding: Finding, details: Straggling) -> str:
    is_, loses, costs = ("was", "lost", "cost") if finding.ended_at else ("is", "loses", "has cost")
    if finding.last_step is not None:
        when = f" from step {finding.step:,} to step {finding.last_step:,}"
    else:
        when = f" from step {finding.step:,} on" if finding.step else ""
    words = _CAUSES[details.cause].words.format(details.detail)
    if details.hotspot:
        words = ", ".join(filter(None, (words, f"at {details.hotspot.place}")))
    why = f", and {loses} the time {words}" if words else ""
    others = details.late_ranks - 1
    who = f"With {plural(others, 'other late rank')}, it" if others else "It"
    return (
        f"{rank.name} {is_} {seconds(details.lag_s)} late each step ({details.share:.0%} of the "
        f"step){when}{why}. {who} {costs} the job {seconds(details.cost_s)}"
    )


def _explain(late: Late) -> Straggling:
    """Find the most specific cause that accounts for at least half of the lag."""

    def excess(figure: Callable[[Stretch], float]) -> float:
        return figure(late.pace.stretch) - median(figure(peer.stretch) for peer in late.peers)

    half = excess(lambda stretch: sum(stretch.phases_s)) / 2
    phases = {
        name: excess(lambda stretch, at=at: stretch.phases_s[at])  # type: ignore[misc]
        for at, name in enumerate(names.PHASES)
    }
    phase = next((name for name, more in phases.items() if more > half), None)
    explaining = {
        name: spent
        for name, spent in late.pace.stretch.functions.items()
        if excess(lambda stretch, name=name: stretch.functions.get(name, 0.0)) >= half  # type: ignore[misc]
    }
    function = min(explaining, key=explaining.__getitem__, default=None)  # The innermost.
    cause, detail = "unknown", ""
    if reasons := _throttled(late):
        cause, detail = "gpu_throttled", reasons
    elif excess(lambda stretch: stretch.collecting_s) >= half:
        cause = "garbage_collection"
    elif excess(lambda stretch: stretch.cpu_wait_s) >= half:
        cause = "cpu"
    elif more := _larger_batches(late, half):
        cause, detail = "larger_batches", more
    elif function:
        cause, detail = "function", function
    elif phase:
        cause, detail = phase if phase in _CAUSES else "phase", phase
    found = Straggling(
        late.gain_s, function, phase, cause, detail, share=0.0, cost_s=0.0, late_ranks=late.together
    )
    return replace(found, hotspot=_hotspot(late, cause))


def _hotspot(late: Late, cause: str) -> Hotspot | None:
    own, *parts = (pace.rank.part(RecentHotspots) for pace in (late.pace, *late.peers))
    if not own:
        return None
    step_s, peers = late.pace.stretch.period_s, [part.now for part in parts if part]
    peers_step_s = median(peer.stretch.period_s for peer in late.peers)
    spot = hotspots.grown(own.now, step_s, peers, peers_step_s, late.gain_s)
    # These slow whichever line happens to run, so only one that the peers do not run says more.
    is_general = cause in ("gpu_throttled", "cpu", "larger_batches")
    is_shared = spot and any(hotspots.share_of(spot, each) for each in peers)
    return None if is_general and is_shared else spot


def _larger_batches(late: Late, least_s: float) -> str:
    """In words, if at its peers' speed its extra tokens or samples would take so much longer."""
    own, *parts = (pace.rank.part(BatchSize) for pace in (late.pace, *late.peers))
    peers_s = median(peer.mean_own_s for peer in late.peers)
    for unit in ("tokens", "samples") if own and own.steps >= _LEAST_BATCHES else ():
        amounts = [amount for part in parts if (amount := getattr(part, unit, None))]
        if (amount := getattr(own, unit)) and amounts:
            usual = median(amounts)
            is_more = (
                amount >= _MORE_DATA * max(amounts) and peers_s * (amount / usual - 1) >= least_s
            )
            return f"more {unit}: {amount:,.0f} a step against {usual:,.0f}" if is_more else ""
    return ""


def _throttled(late: Late) -> str:
    """Under load most GPUs sit at their power cap, so its clock must also be lower than theirs."""
    own, *others = (pace.rank.part(Gpu) or Gpu("") for pace in (late.pace, *late.peers))
    if not own.throttled:
        return ""
    if own.clock_hz and (clocks := [gpu.clock_hz for gpu in others if gpu.clock_hz]):
        is_alone = own.clock_hz < _SLOWER_CLOCK * median(clocks)
    else:
        is_alone = not any(gpu.throttled for gpu in others)
    return ", ".join(own.throttled) if is_alone else ""

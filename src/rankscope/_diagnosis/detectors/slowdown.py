"""Whether the job has become slower than it was, since when, and in which phase."""

from statistics import median

from rankscope._base import names
from rankscope._base.text import seconds
from rankscope._diagnosis import delays, hotspots
from rankscope._diagnosis.paces import late_ranks
from rankscope._model.codec import replace
from rankscope._model.evidence import Evidence, Rank
from rankscope._model.finding import Finding
from rankscope._model.parts.hotspots import RecentHotspots
from rankscope._model.parts.timing import Slowdown, SlowerSteps, Straggling, Timing

_SLOWER, _MIN_LOSS_S = 1.3, 0.005
# It must last for a tenth of the training so far, within these limits.
_SHORTEST_S, _LONGEST_S = 10.0, 60.0
_PARTS = (*names.PHASES, "waiting")
_WHERE = {
    "data": ("in loading data", "Look at the storage, and at what the samples hold by now."),
    "other": (
        "outside the model, the loader and the optimizer",
        "Look for work that grows with each step, such as a list that is gone through again.",
    ),
    "waiting": ("in waiting for peers", "No rank is late, so look at the network."),
}
_IN_MODEL = (
    "Look at the batches' sizes, at recompilations, and at the hosts' load and GPUs' clocks."
)


def detect(evidence: Evidence) -> list[Finding]:
    known = evidence.open("slowdown")
    roles = [
        running
        for role in evidence.by_role(Timing)
        if (running := [each for each in role if each[0].condition != "exited"])
    ]
    if evidence.final or not roles:
        return known
    found = (finding for role in roles for finding in _of_role(role, evidence))
    return list({finding.key: finding for finding in found}.values())


def _with_hotspot(finding: Finding, rank: Rank, slower: SlowerSteps) -> Finding:
    details, part = finding.details_as(Slowdown), rank.part(RecentHotspots)
    if not (details and part and part.before and part.before.samples) or details.hotspot:
        return finding
    now_s, best_s = slower.now_s.step, slower.best_s.step
    if not (spot := hotspots.grown(part.now, now_s, [part.before], best_s, now_s - best_s)):
        return finding
    summary = f"{finding.summary}, at {spot.place}"
    return replace(finding, summary=summary, details=replace(details, hotspot=spot))


def _of_role(ranks: list[tuple[Rank, Timing]], evidence: Evidence) -> list[Finding]:
    first, timings = ranks[0][0], [timing for _, timing in ranks]
    known = [
        each
        for each in evidence.open("slowdown")
        if each.key == first.role and not delays.is_of_earlier_trial(each, first)
    ]
    slowed = [timing.slowdown for timing in timings if timing.slowdown]
    if len(slowed) <= len(timings) / 2:
        return []
    lasted = median(each.for_s for each in slowed)
    best = median(each.best_s.step for each in slowed)
    now = median(each.now_s.step for each in slowed)
    loss, trained = now - best, median(timing.training_s for timing in timings)
    cost_s = lasted * max(loss, 0.0) / now
    # Take the phase from the busiest rank. On the others, the lost time shows as waiting.
    rank, busiest = max(
        ((rank, timing.slowdown) for rank, timing in ranks if timing.slowdown),
        key=lambda each: sum(getattr(each[1].now_s, phase) for phase in names.PHASES),
    )
    if known:
        followed = replace(known[0], cost_s=max(cost_s, known[0].cost_s or 0.0))
        return [_with_hotspot(followed, rank, busiest)]
    if lasted < min(max(trained / 10, _SHORTEST_S), _LONGEST_S):
        return []
    if now < _SLOWER * best or loss < _MIN_LOSS_S:
        return []
    lags = [late.gain_s for late in evidence.derive(late_ranks)]
    lags += [
        late.lag_s
        for each in evidence.open("straggler")
        if (late := each.details_as(Straggling)) and not each.ended_at
    ]
    # A rank that has exited can no longer be seen to be late.
    if any(lag >= loss / 2 for lag in lags) or any(r.condition == "exited" for r in evidence.ranks):
        return []
    if any((each.cost_s or 0.0) >= cost_s / 2 for each in evidence.open("recompilation")):
        return []
    grown = {p: getattr(busiest.now_s, p) - getattr(busiest.best_s, p) for p in _PARTS}
    phase = max(grown, key=grown.__getitem__)
    where, advice = _WHERE.get(phase, (f"in the {phase} phase", _IN_MODEL))
    since = median(each.since for each in slowed)
    began = min((t.first_step_at for t in timings if t.first_step_at), default=since)
    steps = median(each.steps for each, _ in ranks)
    count = max(round(steps - lasted / now), rank.trial_start)
    found = Finding(
        "slowdown",
        "warning",
        f"since {seconds(since - began)} into training, a step takes {seconds(now)} where "
        f"it took {seconds(best)}, and most of the difference is {where}",
        advice,
        "network" if phase == "waiting" else "unknown",
        details=Slowdown(since, now, best, phase),
        key=first.role,
        role=first.role,
        began_at=since,
        step=rank.step_number(count) if steps else None,
        cost_s=cost_s,
    )
    return [_with_hotspot(found, rank, busiest)]

"""Whether the job has become slower than it was, since when, and in which phase."""

from statistics import median

from rankscope._base import names
from rankscope._base.text import seconds
from rankscope._diagnosis.paces import late_ranks
from rankscope._model.codec import replace
from rankscope._model.evidence import Evidence
from rankscope._model.finding import Finding
from rankscope._model.parts.timing import Slowdown, Straggling, Timing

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
    timings = [timing for rank, timing in evidence.having(Timing) if rank.condition != "exited"]
    if evidence.final or not timings:
        return known
    slowed = [timing.slowdown for timing in timings if timing.slowdown]
    if len(slowed) <= len(timings) / 2:
        return []
    lasted = median(each.for_s for each in slowed)
    best = median(each.best_s.step for each in slowed)
    now = median(each.now_s.step for each in slowed)
    loss, trained = now - best, median(timing.training_s for timing in timings)
    cost_s = lasted * max(loss, 0.0) / now
    if known:
        return [replace(each, cost_s=max(cost_s, each.cost_s or 0.0)) for each in known]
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
    # Take the phase from the busiest rank. On the others, the lost time shows as waiting.
    busiest = max(slowed, key=lambda each: sum(getattr(each.now_s, p) for p in names.PHASES))
    grown = {p: getattr(busiest.now_s, p) - getattr(busiest.best_s, p) for p in _PARTS}
    phase = max(grown, key=grown.__getitem__)
    where, advice = _WHERE.get(phase, (f"in the {phase} phase", _IN_MODEL))
    since = median(each.since for each in slowed)
    began = min((t.first_step_at for t in timings if t.first_step_at), default=since)
    steps = median(rank.steps for rank in evidence.ranks)
    return [
        Finding(
            "slowdown",
            "warning",
            f"since {seconds(since - began)} into training, a step takes {seconds(now)} where "
            f"it took {seconds(best)}, and most of the difference is {where}",
            advice,
            "network" if phase == "waiting" else "unknown",
            details=Slowdown(since, now, best, phase),
            began_at=since,
            step=max(round(steps - lasted / now), 0) if steps else None,
            cost_s=cost_s,
        )
    ]

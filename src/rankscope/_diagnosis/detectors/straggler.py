"""Which rank the others keep waiting for, why, and what that has cost."""

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import islice
from statistics import median
from typing import Any, NamedTuple

from rankscope._base import names
from rankscope._base.status import Stretch
from rankscope._base.text import plural, seconds
from rankscope._diagnosis import delays
from rankscope._diagnosis.delays import Baseline, Delay, History, Tally
from rankscope._diagnosis.evidence import Evidence, Rank
from rankscope._diagnosis.finding import FaultCategory, Finding
from rankscope._diagnosis.paces import MIN_WINDOWS, Late, late_ranks

_MAX_STRAGGLERS = 8
_SLOWER_CLOCK = 0.95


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


class _Comparison(NamedTuple):
    """What a straggler is measured against. Its finding keeps this in `measured_from`."""

    peer: int
    """The slowest of the ranks that were on time."""
    peer_loader_s: float
    hidden_s: float
    """How much more of its work than of the peer's fits into a pipeline's bubble."""
    usual_step_s: float
    patience_s: float
    """For so long it must be on time before the finding passes."""

    def baseline(self, peer: History) -> Baseline:
        return lambda *steps: max(peer.own_s(*steps), self.peer_loader_s) + self.hidden_s


def detect(evidence: Evidence) -> list[Finding]:
    """The steadily late ranks, worst first. One that is known gets less benefit of the doubt."""
    known = {finding.ranks[0]: finding for finding in evidence.open("straggler")}
    late = [] if evidence.final else evidence.derive(late_ranks)
    steady = {each.pace.rank.rank: each for each in late if each.is_steady}
    followed = (_followed(finding, evidence, steady.get(rank)) for rank, finding in known.items())
    found = list(filter(None, followed))
    new = filter(None, (_finding(each) for rank, each in steady.items() if rank not in known))
    return found + list(islice(new, max(_MAX_STRAGGLERS - len(found), 0)))


def _finding(late: Late) -> Finding | None:
    pace, peer = late.pace, max(late.peers, key=lambda each: each.floor_s())
    window_s = pace.stretch["period_s"] * pace.stretch["steps"] / len(pace.stretch["own_s"])
    comparison = _Comparison(
        peer.rank.rank,
        peer.stretch["loader_s"] or 0.0,
        pace.hidden_s - peer.hidden_s,
        peer.floor_s() + pace.hidden_s + pace.stretch["waiting_s"],
        max(MIN_WINDOWS * window_s, delays.GAP_S),
    )
    own, peers = History.of(pace.rank), History.of(peer.rank)
    if not (own and peers):
        return None
    baseline = comparison.baseline(peers)
    if not (tally := delays.trace_back(own, baseline, late.gain_s, comparison.patience_s)):
        return None
    facts: dict[str, Any] = _explain(late) | {"late_ranks": late.together}
    cause = _CAUSES[facts["cause"]]
    found = Finding(
        "straggler",
        "warning",
        "",
        f"Other ranks wait for it. {cause.advice}",
        cause.category,
        [pace.rank.rank],
        certain=True,
        evidence=facts,
        key=str(pace.rank.rank),
    )
    return _measured(found, pace.rank, comparison, delays.follow(tally, own, baseline, late.gain_s))


def _followed(finding: Finding, evidence: Evidence, late: Late | None) -> Finding | None:
    """The finding with its figures brought up to date, or None once it has passed."""
    kept = finding.evidence.get("measured_from", {})
    if "tally" not in kept:
        return finding
    comparison = _Comparison(**kept["comparison"])
    pair = evidence.pick((finding.ranks[0], comparison.peer))
    histories = list(filter(None, map(History.of, pair)))
    if len(histories) < 2:
        return finding  # Nothing is known to the contrary.
    own, baseline = histories[0], comparison.baseline(histories[1])
    lag_s = late.gain_s if late else math.inf
    delay = delays.follow(Tally.from_json(kept["tally"]), own, baseline, lag_s)
    on_time_s = own.last_step_at - finding.ended_at if finding.ended_at and delay.ended_at else 0.0
    if on_time_s >= comparison.patience_s and not (late or evidence.final):
        return None
    return _measured(finding, pair[0], comparison, delay)


def _measured(finding: Finding, rank: Rank, comparison: _Comparison, delay: Delay) -> Finding:
    facts = finding.evidence | {
        "lag_s": delay.lag_s,
        "share": delay.lag_s / (delay.lag_s + comparison.usual_step_s),
        "cost_s": delay.cost_s,
        "measured_from": {"comparison": comparison._asdict(), "tally": delay.tally.to_json()},
    }
    measured = delay.applied_to(replace(finding, evidence=facts), rank)
    return replace(measured, summary=_summary(rank, measured))


def _summary(rank: Rank, finding: Finding) -> str:
    facts = finding.evidence
    tense = ("was", "lost", "cost") if finding.ended_at else ("is", "loses", "has cost")
    if finding.last_step is not None:
        when = f" from step {finding.step:,} to step {finding.last_step:,}"
    else:
        when = f" from step {finding.step:,} on" if finding.step else ""
    words = _CAUSES[facts["cause"]].words.format(facts["detail"])
    why = f", and {tense[1]} the time {words}" if words else ""
    others = facts["late_ranks"] - 1
    who = f"With {plural(others, 'other late rank')}, it" if others else "It"
    return (
        f"{rank.name} {tense[0]} {seconds(facts['lag_s'])} late each step ({facts['share']:.0%} "
        f"of the step){when}{why}. {who} {tense[2]} the job {seconds(facts['cost_s'])}"
    )


def _explain(late: Late) -> dict[str, Any]:
    """The deepest cause that accounts for at least half of the lag."""

    def excess(figure: Callable[[Stretch], float]) -> float:
        return figure(late.pace.stretch) - median(figure(peer.stretch) for peer in late.peers)

    half = excess(lambda stretch: sum(stretch["phases_s"])) / 2
    phases = {
        name: excess(lambda stretch, at=at: stretch["phases_s"][at])  # type: ignore[misc]
        for at, name in enumerate(names.PHASES)
    }
    phase = next((name for name, more in phases.items() if more > half), None)
    explaining = {
        name: spent
        for name, spent in late.pace.stretch["functions"].items()
        if excess(lambda stretch, name=name: stretch["functions"].get(name, 0.0)) >= half  # type: ignore[misc]
    }
    function = min(explaining, key=explaining.__getitem__, default=None)  # The innermost.
    cause, detail = "unknown", ""
    if reasons := _throttled(late):
        cause, detail = "gpu_throttled", reasons
    elif excess(lambda stretch: stretch["collecting_s"]) >= half:
        cause = "garbage_collection"
    elif excess(lambda stretch: stretch["cpu_wait_s"]) >= half:
        cause = "cpu"
    elif function:
        cause, detail = "function", function
    elif phase:
        cause, detail = phase if phase in _CAUSES else "phase", phase
    return {"cause": cause, "detail": detail, "phase": phase, "function": function}


def _throttled(late: Late) -> str:
    """Under load most GPUs sit at their power cap, so its clock must also be lower than theirs."""
    own, *others = (pace.rank.parts.get("gpu") or {} for pace in (late.pace, *late.peers))
    if not own.get("throttled"):
        return ""
    if "clock_hz" in own and (clocks := [gpu["clock_hz"] for gpu in others if "clock_hz" in gpu]):
        is_alone = own["clock_hz"] < _SLOWER_CLOCK * median(clocks)
    else:
        is_alone = not any(gpu.get("throttled") for gpu in others)
    return ", ".join(own["throttled"]) if is_alone else ""

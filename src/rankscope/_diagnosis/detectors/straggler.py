"""Which rank the others keep waiting for, why, and what that has cost."""

from collections.abc import Callable
from dataclasses import replace
from statistics import median
from typing import Any, NamedTuple

from rankscope._base import names
from rankscope._base.status import Stretch
from rankscope._base.text import plural, seconds
from rankscope._diagnosis.evidence import Evidence, Rank
from rankscope._diagnosis.finding import FaultCategory, Finding
from rankscope._diagnosis.paces import MIN_WINDOWS, Late, in_lockstep, late_ranks, scales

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


def detect(evidence: Evidence) -> list[Finding]:
    """The steadily late ranks, worst first. One that is known gets less benefit of the doubt."""
    known = {finding.ranks[0]: finding for finding in evidence.open("straggler")}
    late = [] if evidence.final else evidence.derive(late_ranks)
    steady = {each.pace.rank.rank: each for each in late if each.is_steady}
    found = [
        _brought_up_to_date(finding, evidence)
        for rank, finding in known.items()
        if evidence.final or rank in steady or _still_lags(finding, evidence)
    ]
    new = [each for rank, each in steady.items() if rank not in known]
    return found + [_finding(each) for each in new[: max(_MAX_STRAGGLERS - len(found), 0)]]


def _still_lags(finding: Finding, evidence: Evidence) -> bool:
    since = finding.evidence["measured_from"]
    for scale, paces in evidence.derive(scales).items():
        for group in in_lockstep(paces) if scale >= since["scale"] else ():
            by_rank = {pace.rank.rank: pace for pace in group}
            if (pace := by_rank.get(finding.ranks[0])) and (peer := by_rank.get(since["peer"])):
                return pace.own_s(MIN_WINDOWS) - peer.floor_s(MIN_WINDOWS) >= pace.least_lag_s / 2
    return True  # Nothing is known to the contrary.


def _finding(late: Late) -> Finding:
    pace = late.pace
    peer = max(late.peers, key=lambda each: each.floor_s())
    cost = max(pace.own_s() - peer.floor_s(), late.gain_s / 2) * pace.stretch["steps"]
    cost += late.gain_s * _steps_outside(late, peer.floor_s())
    facts: dict[str, Any] = _explain(late) | {
        "lag_s": late.gain_s,
        "share": late.gain_s / (pace.own_s(MIN_WINDOWS) + pace.stretch["waiting_s"]),
        "cost_s": cost,
        "late_ranks": late.together,
        "measured_from": {
            "scale": late.scale,
            "peer": peer.rank.rank,
            "peer_floor_s": peer.stretch["loader_s"] or 0.0,
            "hidden_s": pace.hidden_s - peer.hidden_s,
            "totals": [_totals(pace.rank), _totals(peer.rank)],
            "cost_s": cost,
            "steps": cost / late.gain_s,
        },
    }
    cause = _CAUSES[facts["cause"]]
    return Finding(
        "straggler",
        "warning",
        _summary(pace.rank, facts),
        f"Other ranks wait for it. {cause.advice}",
        cause.category,
        [pace.rank.rank],
        certain=True,
        evidence=facts,
        key=str(pace.rank.rank),
    )


def _steps_outside(late: Late, floor_s: float) -> int:
    """Those since its last window. And those of its warm-up, if it has been late ever since."""
    rank, timing, stretch, hidden_s = late.pace
    was_late = stretch["own_s"][0] - hidden_s - floor_s >= late.gain_s / 2
    if was_late and stretch["until_step"] == stretch["steps"]:
        return int(max(rank.parts.get("steps", 0) - 1, timing["steps"]) - stretch["steps"])
    return timing["steps"] - stretch["until_step"]


def _totals(rank: Rank) -> tuple[int, float]:
    timing = rank.parts.get("phases") or {}
    return timing.get("steps", 0), timing.get("own_s", 0.0)


def _brought_up_to_date(finding: Finding, evidence: Evidence) -> Finding:
    """With what it has cost since it was found. One from an older journal has no cost."""
    since = finding.evidence.get("measured_from")
    pair = evidence.pick((finding.ranks[0], since["peer"])) if since else []
    if not since or len(pair) < 2:
        return finding
    (steps, own), (peer_steps, peer_own) = (
        (now[0] - then[0], now[1] - then[1])
        for now, then in zip(map(_totals, pair), since["totals"], strict=True)
    )
    if min(steps, peer_steps) <= 0:
        return finding
    floor = max(peer_own / peer_steps, since["peer_floor_s"]) + since["hidden_s"]
    cost = since["cost_s"] + max(own - floor * steps, 0.0)
    lag, old = cost / (since["steps"] + steps), finding.evidence
    rest_of_step = old["lag_s"] / old["share"] - old["lag_s"]
    facts = old | {"cost_s": cost, "lag_s": lag, "share": lag / (lag + rest_of_step)}
    return replace(finding, summary=_summary(pair[0], facts), evidence=facts)


def _summary(rank: Rank, facts: dict[str, Any]) -> str:
    words = _CAUSES[facts["cause"]].words.format(facts["detail"])
    why = f", and loses the time {words}" if words else ""
    others = facts["late_ranks"] - 1
    who = f"With {plural(others, 'other late rank')}, it" if others else "It"
    return (
        f"{rank.name} is {seconds(facts['lag_s'])} late each step ({facts['share']:.0%} of the "
        f"step){why}. {who} has cost the job {seconds(facts['cost_s'])}"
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

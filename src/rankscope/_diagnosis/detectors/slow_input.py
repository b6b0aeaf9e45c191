"""Whether the whole job waits for its data."""

from dataclasses import replace

from rankscope._base.text import seconds
from rankscope._diagnosis import delays
from rankscope._diagnosis.delays import History, Tally
from rankscope._diagnosis.evidence import Evidence
from rankscope._diagnosis.finding import Finding
from rankscope._diagnosis.paces import MIN_WINDOWS, Pace, late_ranks, scales

_MIN_SHARE, _LASTING_SHARE = 0.5, 0.25
_MIN_WAIT_S = 0.005
_ADVICE = "Give the loader more workers, make each sample cheaper, or bring the data closer."


def _data_s(pace: Pace) -> float:
    return pace.stretch["phases_s"][0]


def _work_s(pace: Pace) -> float:
    return sum(pace.stretch["phases_s"][1:])


def detect(evidence: Evidence) -> list[Finding]:
    """Ranks with quicker loaders wait for the slowest instead, so that one speaks for all."""
    known = [_followed(finding, evidence) for finding in evidence.open("slow_input")]
    paces = next(iter(evidence.derive(scales).values()), None)
    if evidence.final or not paces:
        return known
    slowest = max(paces, key=lambda pace: pace.own_s())
    waited, share = _data_s(slowest), _data_s(slowest) / max(slowest.step_s, 1e-9)
    if known:
        return known if share >= _LASTING_SHARE else []
    if share < _MIN_SHARE or waited < _MIN_WAIT_S or len(paces) < len(evidence.ranks):
        return []
    own = slowest.stretch["own_s"]
    is_steady = sum(each >= slowest.own_s() / 2 for each in own) >= MIN_WINDOWS - 1
    late = [each for each in evidence.derive(late_ranks) if each.gain_s >= waited / 2]
    if late or not is_steady:  # It is that rank's trouble, or it was one wait.
        return []
    history, work_s = History.of(slowest.rank), _work_s(slowest)
    lag_s = max(waited, slowest.own_s(MIN_WINDOWS) - work_s)
    tally = history and delays.trace_back(history, lambda *_: work_s, lag_s, delays.GAP_S)
    if not tally:
        return []
    kept = {"rank": slowest.rank.rank, "tally": tally.to_json()}
    found = Finding("slow_input", "warning", "", _ADVICE, "resource")
    return [_followed(replace(found, evidence={"measured_from": kept}), evidence)]


def _followed(finding: Finding, evidence: Evidence) -> Finding:
    """With its figures brought up to date, on the rank that was slowest when it was noticed."""
    kept = finding.evidence.get("measured_from")
    rank = evidence.by_rank.get(kept["rank"]) if kept else None
    if not (kept and rank and (history := History.of(rank))):
        return finding
    timing = rank.parts["phases"]
    pace = Pace(rank, timing, timing["stretches"][min(timing["stretches"], key=int)])
    delay = delays.follow(Tally.from_json(kept["tally"]), history, lambda *_: _work_s(pace))
    step_s = delay.lag_s + _work_s(pace) + pace.stretch["waiting_s"]
    facts = {"data_s": delay.lag_s, "step_s": step_s, "share": delay.lag_s / step_s}
    summary = (
        f"the job {'waited' if delay.ended_at else 'waits'} for its data for "
        f"{seconds(delay.lag_s)} of each {seconds(step_s)} step ({facts['share']:.0%})"
    )
    state = {"measured_from": kept | {"tally": delay.tally.to_json()}}
    return delay.applied_to(replace(finding, summary=summary, evidence=facts | state), rank)

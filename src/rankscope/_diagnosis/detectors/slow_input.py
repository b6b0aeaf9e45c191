"""Whether the whole job waits for its data."""

from rankscope._base.text import seconds
from rankscope._diagnosis import delays
from rankscope._diagnosis.delays import History
from rankscope._diagnosis.paces import MIN_WINDOWS, RankPace, late_ranks, scales
from rankscope._model.codec import replace
from rankscope._model.evidence import Evidence
from rankscope._model.finding import Finding
from rankscope._model.parts.timing import SlowInput, Timing

_MIN_SHARE, _LASTING_SHARE = 0.5, 0.25
_MIN_WAIT_S = 0.005
_ADVICE = "Give the loader more workers, make each sample cheaper, or bring the data closer."


def _data_s(pace: RankPace) -> float:
    return pace.stretch.phases_s.data


def _work_s(pace: RankPace) -> float:
    return sum(pace.stretch.phases_s[1:])


def detect(evidence: Evidence) -> list[Finding]:
    """Only the slowest rank is looked at. Those with quicker loaders wait for it instead."""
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
    own = slowest.stretch.own_s
    is_steady = sum(each >= slowest.own_s() / 2 for each in own) >= MIN_WINDOWS - 1
    late = [each for each in evidence.derive(late_ranks) if each.gain_s >= waited / 2]
    if late or not is_steady:  # Then one rank is a straggler, or it was a single long wait.
        return []
    history, work_s = History.of(slowest.rank), _work_s(slowest)
    lag_s = max(waited, slowest.own_s(MIN_WINDOWS) - work_s)
    tally = history and delays.trace_back(history, lambda *_: work_s, lag_s, delays.GAP_S)
    if not tally:
        return []
    details = SlowInput(waited, slowest.step_s, share, slowest.rank.rank, tally)
    found = Finding("slow_input", "warning", "", _ADVICE, "resource", details=details)
    return [_followed(found, evidence)]


def _followed(finding: Finding, evidence: Evidence) -> Finding:
    """The finding with its figures brought up to date."""
    known = finding.details_as(SlowInput)
    if not (known and known.tally and known.measured_on in evidence.by_rank):
        return finding
    rank = evidence.by_rank[known.measured_on]
    if not ((timing := rank.part(Timing)) and (history := History.of(rank))):
        return finding
    pace = RankPace(rank, timing, timing.stretches[min(timing.stretches)])
    delay = delays.follow(known.tally, history, lambda *_: _work_s(pace))
    step_s = delay.lag_s + _work_s(pace) + pace.stretch.waiting_s
    details = SlowInput(delay.lag_s, step_s, delay.lag_s / step_s, rank.rank, delay.tally)
    summary = (
        f"the job {'waited' if delay.ended_at else 'waits'} for its data for "
        f"{seconds(delay.lag_s)} of each {seconds(step_s)} step ({details.share:.0%})"
    )
    return delay.applied_to(replace(finding, summary=summary, details=details), rank)

"""Whether the whole job waits for its data."""

from rankscope._base.text import plural, seconds
from rankscope._diagnosis import delays, loaders
from rankscope._diagnosis.delays import History
from rankscope._diagnosis.paces import MIN_WINDOWS, RankPace, late_ranks, scales, steps_done
from rankscope._model.codec import replace
from rankscope._model.evidence import Evidence, Rank
from rankscope._model.finding import Finding
from rankscope._model.parts.hotspots import Hotspot, RecentHotspots
from rankscope._model.parts.timing import SlowInput, Timing
from rankscope._model.parts.wastes import Loading, Restarts

_MIN_SHARE, _LASTING_SHARE = 0.5, 0.25
_MIN_WAIT_S = 0.005
_LEAST_RESTARTS, _RESTART_SHARE, _LEAST_RESTARTING_S = 2, 0.2, 1.0
_RESTARTS = "restarts"


def _data_s(pace: RankPace) -> float:
    return pace.stretch.phases_s.data


def _work_s(pace: RankPace) -> float:
    return sum(pace.stretch.phases_s[1:])


def detect(evidence: Evidence) -> list[Finding]:
    restarts = [(r, part.restarts) for r, part in evidence.having(Loading) if part.restarts]
    rank, worst = max(restarts, key=lambda each: each[1].seconds, default=(None, None))
    found = _restarting(rank, worst, evidence) if rank and worst else []
    return found + _waiting(evidence)


def _hotspot(rank: Rank) -> Hotspot | None:
    """The function that takes most of the time for loading data, if one does."""
    spots = part.now.top if (part := rank.part(RecentHotspots)) else []
    loading = [spot for spot in spots if spot.phase == "data"]
    is_clear = loading and loading[0].share >= sum(spot.share for spot in loading) / 2
    return loading[0] if is_clear else None


def _restarting(rank: Rank, restarts: Restarts, evidence: Evidence) -> list[Finding]:
    is_known = any(each.key == _RESTARTS for each in evidence.open("slow_input"))
    is_costly = restarts.count >= _LEAST_RESTARTS and restarts.seconds >= _LEAST_RESTARTING_S
    if not is_costly or restarts.share < _RESTART_SHARE / (2 if is_known else 1):
        return []
    each_s = restarts.seconds / restarts.count
    data_s = restarts.seconds / max(steps_done(rank) - restarts.first_step, 1)
    details = SlowInput(
        data_s,
        data_s / restarts.share,
        restarts.share,
        rank.rank,
        hotspot=_hotspot(rank),
        restarts=restarts.count,
        restart_s=each_s,
    )
    where = f". Most of the loading is at {details.hotspot.place}" if details.hotspot else ""
    summary = (
        f"the loader starts its workers anew each epoch, which takes {seconds(each_s)}, or "
        f"{restarts.share:.0%} of the time. {plural(restarts.count, 'restart')} have cost the job "
        f"{seconds(restarts.seconds)}{where}"
    )
    found = Finding(
        "slow_input",
        "warning",
        summary,
        loaders.restart_advice(restarts),
        "code",
        details=details,
        key=_RESTARTS,
        began_at=restarts.first_at,
        step=rank.step_number(restarts.first_step) if rank.steps else None,
        cost_s=restarts.seconds,
    )
    return [found]


def _waiting(evidence: Evidence) -> list[Finding]:
    """Only the slowest rank is looked at. Those with quicker loaders wait for it instead."""
    known = [
        _followed(finding, evidence)
        for finding in evidence.open("slow_input")
        if finding.key != _RESTARTS
        and not any(delays.is_of_earlier_trial(finding, r) for r in _measured_on(finding, evidence))
    ]
    paces = next(iter(evidence.derive(scales).values()), None)
    if evidence.final or not paces:
        return known
    slowest = max(paces, key=lambda pace: pace.own_s())
    waited, share = _data_s(slowest), _data_s(slowest) / max(slowest.step_s, 1e-9)
    loading = slowest.rank.part(Loading)
    if (
        loading
        and loading.restarts
        and 2 * loading.restarts.share >= max(share, 2 * _RESTART_SHARE)
    ):
        return []  # Starting the workers explains it, and has a finding of its own.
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
    found = Finding("slow_input", "warning", "", "", "resource", details=details)
    return [_followed(found, evidence)]


def _measured_on(finding: Finding, evidence: Evidence) -> list[Rank]:
    known = finding.details_as(SlowInput)
    return evidence.pick([known.measured_on] if known and known.measured_on is not None else [])


def _followed(finding: Finding, evidence: Evidence) -> Finding:
    """The finding with its figures brought up to date."""
    known = finding.details_as(SlowInput)
    if not (known and known.tally and (ranks := _measured_on(finding, evidence))):
        return finding
    rank = ranks[0]
    if not ((timing := rank.part(Timing)) and (history := History.of(rank))):
        return finding
    pace = RankPace(rank, timing, timing.stretches[min(timing.stretches)])
    delay = delays.follow(known.tally, history, lambda *_: _work_s(pace))
    step_s = delay.lag_s + _work_s(pace) + pace.stretch.waiting_s
    spot = (None if delay.ended_at else _hotspot(rank)) or known.hotspot
    details = SlowInput(delay.lag_s, step_s, delay.lag_s / step_s, rank.rank, delay.tally, spot)
    summary = (
        f"the job {'waited' if delay.ended_at else 'waits'} for its data for "
        f"{seconds(delay.lag_s)} of each {seconds(step_s)} step ({details.share:.0%})"
    )
    summary += f", mostly at {spot.place}" if spot else ""
    advice = loaders.advice(rank, evidence)
    return delay.applied_to(replace(finding, summary=summary, advice=advice, details=details), rank)

"""Whether the whole job waits for its data."""

from rankscope._base.text import seconds
from rankscope._diagnosis.evidence import Evidence
from rankscope._diagnosis.finding import Finding
from rankscope._diagnosis.paces import MIN_WINDOWS, Pace, late_ranks, scales

_MIN_SHARE, _LASTING_SHARE = 0.5, 0.25
_MIN_WAIT_S = 0.005


def _data_s(pace: Pace) -> float:
    return pace.stretch["phases_s"][0]


def detect(evidence: Evidence) -> list[Finding]:
    """Ranks with quicker loaders wait for the slowest instead, so that one speaks for all."""
    known, paces = evidence.open("slow_input"), next(iter(evidence.derive(scales).values()), None)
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
    return [
        Finding(
            "slow_input",
            "warning",
            f"the job waits for its data for {seconds(waited)} of each "
            f"{seconds(slowest.step_s)} step ({share:.0%})",
            "Give the loader more workers, make each sample cheaper, or bring the data closer.",
            "resource",
            evidence={"data_s": waited, "step_s": slowest.step_s, "share": share},
        )
    ]

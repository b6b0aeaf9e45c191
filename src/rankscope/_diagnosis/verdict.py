"""Running the detectors, and from their findings an attempt's true status and culprit."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from rankscope._base import names
from rankscope._base.errors import Guard
from rankscope._base.records import Attributes
from rankscope._diagnosis import detectors
from rankscope._diagnosis.delays import GAP_S, History
from rankscope._diagnosis.detectors import gpu_error
from rankscope._diagnosis.detectors.peer_lost import SHARED_STORE_HINT, has_restart_bug
from rankscope._diagnosis.evidence import Evidence
from rankscope._diagnosis.exits import Exit
from rankscope._diagnosis.finding import Finding
from rankscope._diagnosis.onset import dated_cause

_MAX_RANKS_NAMED = 256
_SEVERITIES = ("error", "warning", "info")
_CULPRIT_KEYS = (
    names.CULPRIT_RANK,
    names.CULPRIT_HOST,
    names.CULPRIT_CAUSE,
    names.CULPRIT_DETAIL,
    names.CULPRIT_CERTAIN,
)


class Culprit(NamedTuple):
    rank: int | None
    host: str
    cause: str
    detail: str
    certain: bool = True

    @staticmethod
    def of(finding: Finding) -> "Culprit | None":
        if not finding.ranks:
            return None
        cause = finding.evidence.get("cause", finding.kind)
        detail = finding.evidence.get("detail", finding.summary)
        host = finding.hosts[0] if finding.hosts else ""
        return Culprit(finding.ranks[0], host, cause, detail, finding.certain)

    def attributes(self) -> Attributes:
        pairs = zip(_CULPRIT_KEYS, self, strict=True)
        return {key: value for key, value in pairs if value is not None}

    @staticmethod
    def from_attributes(found: Attributes) -> "Culprit | None":
        if names.CULPRIT_CAUSE not in found:
            return None
        return Culprit(found.get(names.CULPRIT_RANK), *(found[key] for key in _CULPRIT_KEYS[1:]))


class Verdict(NamedTuple):
    status: str
    summary: str
    culprit: Culprit | None = None
    hint: str | None = None
    findings: Sequence[Finding] = ()
    """Those that still stand at the end, the root cause first."""


def _name(detector: detectors.Detector) -> str:
    return detector.__module__.rpartition(".")[2]


def is_cause(finding: Finding) -> bool:
    return finding.detector in map(_name, detectors.CAUSES)


def precedence(finding: Finding) -> tuple[bool, int, bool]:
    return finding.has_passed, _SEVERITIES.index(finding.severity), not is_cause(finding)


def _run(detector: detectors.Detector, evidence: Evidence) -> list[Finding]:
    name = _name(detector)
    with Guard(f"the {name} detector"):
        return [
            each if each.detector else _completed(each, name, evidence)
            for each in detector(evidence)
        ]
    return evidence.open(name)


def _completed(finding: Finding, detector: str, evidence: Evidence) -> Finding:
    ranks = list(finding.ranks[:_MAX_RANKS_NAMED])
    lost = {rank: node.host for node in evidence.lost for rank in node.ranks}
    hosts = (evidence.by_rank[r].host if r in evidence.by_rank else lost.get(r) for r in ranks)
    place = {"ranks": ranks, "hosts": list(dict.fromkeys(filter(None, hosts)))}
    finding = replace(finding, detector=detector, attempt=evidence.attempt, **place)  # type: ignore[arg-type]
    if is_cause(finding):
        dated = finding if finding.began_at else dated_cause(finding, evidence)
        return replace(dated, noticed_at=evidence.at)
    # Some detectors make their findings anew each time. It was still noticed only once.
    known = next((each for each in evidence.open(detector) if each.key == finding.key), None)
    noticed_at = known.noticed_at if known else evidence.at
    began_at = finding.began_at or (known.began_at if known else noticed_at)
    return replace(finding, began_at=began_at, noticed_at=noticed_at)


def diagnose(evidence: Evidence) -> list[Finding]:
    """Every finding that the evidence supports, the root cause first."""
    causes = (_run(detector, evidence) for detector in detectors.CAUSES)
    found = next(filter(None, causes), [])
    others = [finding for detector in detectors.OTHERS for finding in _run(detector, evidence)]
    with Guard("relating a failure to the GPUs' errors"):
        found = [gpu_error.explain(cause, others, evidence) for cause in found]
    return sorted([*found, *others], key=precedence)


def as_of(
    moment: float, findings: Sequence[Finding], stopped_at: float | None = None
) -> list[Finding]:
    """A stall has cost all the time until `moment`. What slowed the steps ended when they did."""
    stopped_at = stopped_at or next((each.began_at for each in findings if each.is_stall), None)
    return [
        replace(each, ended_at=max(stopped_at, each.began_at))
        if stopped_at and each.cost_s and not (each.ended_at or each.is_stall)
        else each.lasting_until(moment)
        for each in findings
    ]


def _steps_stopped_at(evidence: Evidence) -> float | None:
    """If that was well before the attempt's end, as with a last evaluation."""
    histories = filter(None, map(History.of, evidence.ranks))
    last = max((history.last_step_at for history in histories), default=evidence.at)
    return last if evidence.at - last >= GAP_S else None


def decide(evidence: Evidence) -> Verdict:
    """The verdict on an attempt that is over."""
    findings = diagnose(evidence)
    was_slowed = any(each.cost_s for each in findings)
    findings = as_of(evidence.at, findings, _steps_stopped_at(evidence) if was_slowed else None)
    cause = next((f for f in findings if f.severity == "error" and is_cause(f)), None)
    status, summary = _status(evidence, cause)
    culprit = Culprit.of(cause) if cause and status != "succeeded" else None
    hint = SHARED_STORE_HINT if has_restart_bug(evidence) else None
    return Verdict(status, summary, culprit, hint, findings)


def _status(evidence: Evidence, cause: Finding | None) -> tuple[str, str]:
    reasons, victims = evidence.stop_reasons, evidence.ended("lost_peer", "timed_out")
    failed = evidence.ended("failed")
    if "cancelled" in reasons and not failed:
        while_hung = f" while hung: {cause.summary}" if cause else ""
        return "cancelled", f"the launcher was told to stop{while_hung}"
    if cause:
        is_unseen = cause.kind == "node_lost" and not (victims or reasons)
        return "lost" if is_unseen else "failed", cause.summary
    if failed or (victims and not evidence.was_told_to_stop()):
        return "failed", "a worker failed, and the evidence does not say why"
    if "error" in reasons:
        return "failed", "the launcher itself failed, and stopped its workers"
    if victims or "rescaled" in reasons or evidence.ended("stopped"):
        return "rescaled", "the workers were stopped for a new rendezvous"
    if len(evidence.ended("finished")) < evidence.world_size:
        return "succeeded", "every worker whose end was seen finished"
    return "succeeded", "every worker finished"


def part_played(ending: Exit, verdict: Verdict) -> str:
    """`culprit`, `victim`, `suspect` if the evidence leaves it open, or `none`."""
    culprit = verdict.culprit
    if culprit and culprit.rank == ending.rank:
        return "culprit" if culprit.certain else "suspect"
    if ending.ending == "failed":
        return "victim" if culprit and culprit.certain else "suspect"
    return "victim" if verdict.status == "failed" and ending.ending != "finished" else "none"

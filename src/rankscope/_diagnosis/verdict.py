"""Running the detectors, and from their findings an attempt's true status and culprit."""

from collections.abc import Sequence

from rankscope._base.errors import Guard
from rankscope._diagnosis import detectors
from rankscope._diagnosis.delays import GAP_S, History
from rankscope._diagnosis.detectors import gpu_error, nonfinite
from rankscope._diagnosis.detectors.peer_lost import SHARED_STORE_HINT, has_restart_bug
from rankscope._diagnosis.onset import dated_cause
from rankscope._model.codec import replace
from rankscope._model.evidence import UNNAMED, Evidence, Exit, Rank
from rankscope._model.finding import Finding
from rankscope._model.verdict import Blame, Culprit, Verdict

TOLD_TO_STOP = "the launcher was told to stop"
_MAX_RANKS_NAMED = 256
_SEVERITIES = ("error", "warning", "info")


def _name(detector: detectors.Detector) -> str:
    return detector.__module__.rpartition(".")[2]


def is_cause(finding: Finding) -> bool:
    return finding.detector in map(_name, detectors.CAUSES)


def cause_in(findings: Sequence[Finding]) -> Finding | None:
    return next((each for each in findings if each.severity == "error" and is_cause(each)), None)


def precedence(finding: Finding) -> tuple[bool, int, bool]:
    return finding.has_passed, _SEVERITIES.index(finding.severity), not is_cause(finding)


def _run(detector: detectors.Detector, evidence: Evidence) -> list[Finding]:
    name = _name(detector)
    with Guard(f"the {name} detector"):
        return [
            _placed(each if each.detector else _completed(each, name, evidence), evidence)
            for each in detector(evidence)
        ]
    return evidence.open(name)


def _placed(finding: Finding, evidence: Evidence) -> Finding:
    """Give a finding its role and trial, and say what its step counts from, where that matters."""
    if not (rank := _spoken_for(finding, evidence)):
        return finding
    same = (each for each in evidence.open(finding.detector) if each.key == finding.key)
    known, trial = next(same, None), finding.trial
    if trial is None and rank.trial:  # One that was open before the second trial is of the first.
        trial = (known.trial or 0) if known and not is_cause(finding) else rank.trial
    roles = {each.role for each in evidence.pick(finding.ranks) or evidence.ranks}
    role = finding.role or (roles.pop() if len(roles) == 1 else "")
    notes = [f"role {role}"] if role and len(finding.ranks) != 1 else []  # One rank's name has it.
    if trial is not None and rank.trial:
        notes.append(f"trial {trial}")
    is_unknown = not (trial or any(each.source for each in rank.numbering.ranges))
    if evidence.is_restart and is_unknown and finding.step is not None and not is_cause(finding):
        notes.append("steps count from this attempt")
    summary = finding.summary.replace(finding.note, "", 1)
    note = f" ({'; '.join(notes)})" if notes else ""
    trial = trial if rank.trial else None
    return replace(finding, summary=summary + note, note=note, trial=trial, role=role)


def _spoken_for(finding: Finding, evidence: Evidence) -> Rank | None:
    """The blamed rank, or else the one that has trained most."""
    ranks = evidence.pick(finding.ranks[:1]) or evidence.ranks
    return max(ranks, key=lambda rank: rank.steps, default=None)


def _completed(finding: Finding, detector: str, evidence: Evidence) -> Finding:
    """Fill in the fields that detectors leave out."""
    # If the likeliest culprit has no number, naming the next one would mislead.
    is_named = not finding.ranks or finding.ranks[0] > UNNAMED
    ranks = [rank for rank in finding.ranks[:_MAX_RANKS_NAMED] if is_named and rank > UNNAMED]
    lost = {rank: node.host for node in evidence.lost for rank in node.ranks}
    hosts = (evidence.by_rank[r].host if r in evidence.by_rank else lost.get(r) for r in ranks)
    finding = replace(
        finding,
        ranks=ranks,
        hosts=list(dict.fromkeys(filter(None, (*hosts, *finding.hosts)))),
        certain=finding.certain and is_named,
    )
    finding = replace(finding, detector=detector, attempt=evidence.attempt)
    if is_cause(finding):
        dated = finding if finding.began_at else dated_cause(finding, evidence)
        return replace(dated, noticed_at=evidence.at)
    # Some detectors build their findings anew each time, so keep the first one's times.
    known = next((each for each in evidence.open(detector) if each.key == finding.key), None)
    noticed_at = known.noticed_at if known else evidence.at
    began_at = finding.began_at or (known.began_at if known else noticed_at)
    return replace(finding, began_at=began_at, noticed_at=noticed_at)


def diagnose(evidence: Evidence) -> list[Finding]:
    """Every finding that the evidence supports, the root cause first."""
    causes = (_run(detector, evidence) for detector in detectors.CAUSES)
    found = next(filter(None, causes), [])
    others = [finding for detector in detectors.OTHERS for finding in _run(detector, evidence)]
    with Guard("relating a failure to what came before it"):
        found = [gpu_error.explain(cause, others, evidence) for cause in found]
        found = [nonfinite.explain(cause, others) for cause in found]
    return sorted([*found, *others], key=precedence)


def as_of(
    moment: float, findings: Sequence[Finding], stopped_at: float | None = None
) -> list[Finding]:
    """The findings at `moment`. A stall lasts until then, and slow steps end where it begins."""
    stopped_at = stopped_at or next((each.began_at for each in findings if each.is_stall), None)
    return [
        replace(each, ended_at=max(stopped_at, each.began_at))
        if stopped_at and each.cost_s and not (each.ended_at or each.is_stall)
        else each.lasting_until(moment)
        for each in findings
    ]


def _steps_stopped_at(evidence: Evidence) -> float | None:
    """When the last step ended, if the attempt went on well after it, as to evaluate."""
    histories = filter(None, map(History.of, evidence.ranks))
    last = max((history.last_step_at for history in histories), default=evidence.at)
    return last if evidence.at - last >= GAP_S else None


def decide(evidence: Evidence) -> Verdict:
    """The verdict on an attempt that is over."""
    findings = diagnose(evidence)
    was_slowed = any(each.cost_s for each in findings)
    findings = as_of(evidence.at, findings, _steps_stopped_at(evidence) if was_slowed else None)
    cause = cause_in(findings)
    status, summary = _status(evidence, cause)
    culprit = Culprit.of(cause) if cause and status != "succeeded" else None
    hint = SHARED_STORE_HINT if has_restart_bug(evidence) else None
    return Verdict(status, summary, culprit, hint, findings, cause)


def _status(evidence: Evidence, cause: Finding | None) -> tuple[str, str]:
    reasons, victims = evidence.stop_reasons, evidence.ended("lost_peer", "timed_out")
    failed = evidence.ended("failed")
    if "cancelled" in reasons and not failed:
        if cause and cause.kind == "stopped":
            return "cancelled", cause.summary
        while_hung = f" while hung: {cause.summary}" if cause else ""
        return "cancelled", TOLD_TO_STOP + while_hung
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


def blame_of(ending: Exit, verdict: Verdict) -> Blame:
    culprit = verdict.culprit
    if culprit and culprit.rank == ending.rank:
        return "culprit" if culprit.certain else "suspect"
    if ending.ending == "failed":
        return "victim" if culprit and culprit.certain else "suspect"
    return "victim" if verdict.status == "failed" and ending.ending != "finished" else "none"

"""When a finding's trouble began, and at which step, where its detector does not say."""

from dataclasses import replace

from rankscope._diagnosis import errors
from rankscope._diagnosis.evidence import Evidence
from rankscope._diagnosis.finding import Finding, idle_s

_FAILURES = ("failed", "lost_peer", "timed_out")


def dated_cause(finding: Finding, evidence: Evidence) -> Finding:
    """For the reason why an attempt stalled or failed. Its step is the one that never finished."""
    ranks = evidence.pick(finding.ranks[:1]) or evidence.ranks
    done = min((rank.parts["steps"] for rank in ranks if "steps" in rank.parts), default=0)
    return replace(finding, began_at=_began_at(finding, evidence), step=done or None)


def _began_at(finding: Finding, evidence: Evidence) -> float:
    if (idle := idle_s(finding.evidence)) is not None:
        # A rank whose wait has timed out was last seen idle then, and not at the attempt's end.
        timeouts = (rank.exit.time for rank in evidence.ended("timed_out") if rank.exit)
        return min(timeouts, default=evidence.at) - idle
    for rank in evidence.pick(finding.ranks[:1]):
        if rank.exit and rank.ending != "stopped":
            caught = errors.own_error(rank.parts) if rank.ending == "finished" else None
            return caught["time"] if caught else rank.exit.time
    failures = [rank.exit.time for rank in evidence.ended(*_FAILURES) if rank.exit]
    raised = [error["time"] for rank in evidence.ranks if (error := errors.fatal_error(rank.parts))]
    return min(failures or raised, default=evidence.at)

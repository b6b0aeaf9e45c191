"""When a finding's trouble began, and at which step, where its detector does not say."""

from rankscope._diagnosis import errors
from rankscope._model.codec import replace
from rankscope._model.evidence import Ending, Evidence, Rank
from rankscope._model.finding import Finding, Waits
from rankscope._model.parts.progress import StepCount

_FAILURES: tuple[Ending, ...] = ("failed", "lost_peer", "timed_out")
# A worker that a signal kills was last seen alive at most this long before.
_POLL_S = 0.6


def dated_cause(finding: Finding, evidence: Evidence) -> Finding:
    """Fill in `began_at` and `step` of a finding that says why an attempt stalled or failed."""
    return replace(finding, began_at=_began_at(finding, evidence), step=_step(finding, evidence))


def _began_at(finding: Finding, evidence: Evidence) -> float:
    if (waits := finding.details_as(Waits)) and waits.idle_s is not None:
        # A rank whose wait has timed out was last seen idle then, and not at the attempt's end.
        timeouts = (rank.exit.time for rank in evidence.ended("timed_out") if rank.exit)
        return min(timeouts, default=evidence.at) - waits.idle_s
    failures = [rank.exit.time for rank in evidence.ended(*_FAILURES) if rank.exit]
    for rank in evidence.pick(finding.ranks[:1]):
        if rank.exit and rank.ending == "failed" and rank.exit.cause == "signal":
            # It died after it was last seen, and before any peer noticed.
            seen = rank.exit.time
            return min(seen + _POLL_S, evidence.at, *(time for time in failures if time > seen))
        if rank.exit and rank.ending != "stopped":
            caught = errors.own_error(rank) if rank.ending == "finished" else None
            return caught.time if caught else rank.exit.time
    raised = [error.time for rank in evidence.ranks if (error := errors.fatal_error(rank))]
    return min(failures or raised, default=evidence.at)


def _has_final_count(rank: Rank) -> bool:
    """One that was killed, frozen or cut off may have taken more steps than it has reported."""
    if rank.exit and rank.ending == "failed":
        return bool(rank.exit.error_type)
    return rank.condition in ("running", "exited") and bool(rank.part(StepCount))


def _step(finding: Finding, evidence: Evidence) -> int | None:
    """The step that never finished: the blamed rank's, or else that at which the others wait."""
    blamed = evidence.pick(finding.ranks[:1])
    least = max((rank.steps for rank in blamed), default=0)
    told = [*filter(_has_final_count, blamed)] or filter(_has_final_count, evidence.ranks)
    reached = (rank for rank in told if rank.steps >= least)
    first = min(reached, key=lambda rank: rank.steps, default=None)
    return first.step_number(first.steps) if first and first.steps else None

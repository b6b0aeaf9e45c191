"""When a finding's trouble began, how long it lasted, and what it cost. It knows no kinds."""

from typing import Any, NamedTuple

from rankscope._base.text import seconds
from rankscope._report.attempts import AttemptSummary
from rankscope._report.report import Report

_FAILURES = ("failed", "lost_peer", "timed_out")


class Period(NamedTuple):
    since: float
    until: float
    is_stall: bool
    is_failure: bool
    """It happened at one moment, and the rest of the period is the attempt coming down."""
    cost_s: float | None
    """The time that the whole job lost to being slowed, if the evidence says."""

    @property
    def length(self) -> float:
        return self.until - self.since


def attempt_of(finding: dict[str, Any], report: Report) -> AttemptSummary | None:
    return next((each for each in report.attempts if each.attempt == finding["attempt"]), None)


def _first_failure(finding: dict[str, Any], attempt: AttemptSummary) -> float | None:
    failed = [worker for worker in attempt.workers if worker.ending in _FAILURES]
    blamed = [worker for worker in failed if worker.rank in finding["ranks"][:1]]
    return min((worker.trouble_at for worker in blamed or failed), default=None)


def _last_moment(finding: dict[str, Any], attempt: AttemptSummary, report: Report) -> float:
    return float(finding["ended_at"] or attempt.ended_at or report.started_at + report.duration_s)


def _ended_in_stall(finding: dict[str, Any], attempt: AttemptSummary) -> bool:
    is_stall = finding["severity"] == "error" and "idle_s" in finding["evidence"]
    return is_stall and finding["attempt"] == attempt.attempt


def period_of(finding: dict[str, Any], report: Report) -> Period:
    evidence, at = finding["evidence"], finding["at"]
    if (attempt := attempt_of(finding, report)) is None:
        return Period(at, at, False, True, None)
    until = _last_moment(finding, attempt, report)
    is_stall = "idle_s" in evidence
    is_failure = finding["severity"] == "error" and at >= until and not is_stall
    since = evidence.get("since") or at - evidence.get("idle_s", 0.0)
    if is_failure:
        since = _first_failure(finding, attempt) or since
    since = min(max(since, attempt.started_at), until)  # Hosts' clocks differ.
    if not (is_stall or is_failure):  # A job that stands still is no longer slow.
        stalls = (f for f in report.findings if _ended_in_stall(f, attempt))
        until = min([until, *(max(period_of(f, report).since, since) for f in stalls)])
    cost = evidence.get("cost_s")
    # Only the end of an attempt brings a finding's own figure up to date.
    if "share" in evidence and (cost is None or finding["ended_at"] or not attempt.ended_at):
        cost = (cost or 0.0) + evidence["share"] * (until - since)
    return Period(since, until, is_stall, is_failure, cost)


def summary_of(finding: dict[str, Any], period: Period) -> str:
    """A stall is reported as soon as it is noticed. By now its whole length is known."""
    summary: str = finding["summary"]
    if not period.is_stall:
        return summary
    noticed = f"no progress for {seconds(finding['evidence']['idle_s'])}"
    return summary.replace(noticed, f"no progress for {seconds(period.length)}", 1)


def verb_of(finding: dict[str, Any], period: Period) -> str:
    if period.is_failure:
        return "happened"
    return "began" if period.is_stall or "since" in finding["evidence"] else "noticed"


def course_of(finding: dict[str, Any], period: Period, report: Report) -> str:
    """What follows the time at which it began, as in `12 s into attempt 0, and lasted 22 s`."""
    if (attempt := attempt_of(finding, report)) is None:
        return f"in attempt {finding['attempt']}."
    words = f"{seconds(period.since - attempt.started_at)} into attempt {attempt.attempt}"
    length = seconds(period.length) + " more" * (verb_of(finding, period) == "noticed")
    if not period.length:
        words += "."
    elif period.is_failure:
        words += f". The attempt ended {length} later."
    elif period.until < _last_moment(finding, attempt, report):
        words += f", and lasted {length}, until the job hung."
    elif attempt.ended_at is None and finding["ended_at"] is None:
        words += f", and has lasted {length} so far."
    elif period.until == attempt.ended_at:
        words += f", and lasted {length}, until the attempt ended."
    else:
        words += f", and passed after {length}."
    if period.cost_s and seconds(period.cost_s) not in finding["summary"]:
        words += f" In all it cost the job about {seconds(period.cost_s)}."
    later = (each.training_at for each in report.attempts if each.attempt > attempt.attempt)
    if finding["severity"] == "error" and (resumed := next(filter(None, later), None)):
        words += f" Training resumed {seconds(max(resumed - period.since, 0))} after it began."
    return words

"""Putting a finding's period and cost into words. Its detector has worked out the figures."""

from typing import NamedTuple

from rankscope._base.text import plural, seconds
from rankscope._model.finding import Finding
from rankscope._report.attempts import AttemptSummary
from rankscope._report.report import Report


class Period(NamedTuple):
    since: float
    until: float
    """If the finding has not ended, this is the attempt's end, or the present."""
    is_stall: bool
    is_failure: bool
    """A failure happens at one moment. The rest of its period is the attempt's teardown."""

    @property
    def length(self) -> float:
        return self.until - self.since


def attempt_of(finding: Finding, report: Report) -> AttemptSummary | None:
    return next((each for each in report.attempts if each.attempt == finding.attempt), None)


def period_of(finding: Finding, report: Report) -> Period:
    since = until = finding.began_at
    if attempt := attempt_of(finding, report):
        until = finding.ended_at or attempt.ended_at or report.started_at + report.duration_s
    is_stall = finding.is_stall
    is_failure = finding.severity == "error" and not is_stall
    return Period(since, max(until, since), is_stall, is_failure)  # Hosts' clocks differ.


def _has_unknown_start(finding: Finding, period: Period) -> bool:
    return finding.began_at == finding.noticed_at and not period.is_failure


def verb_of(finding: Finding, period: Period) -> str:
    if period.is_failure:
        return "happened"
    return "noticed" if _has_unknown_start(finding, period) else "began"


def _length(finding: Finding, period: Period, attempt: AttemptSummary) -> str:
    length = seconds(period.length) + " more" * _has_unknown_start(finding, period)
    if period.is_failure:
        return f". The attempt ended {length} later."
    if finding.step is not None and finding.last_step is not None:
        steps = plural(finding.last_step - finding.step + 1, "step")
        return f", and lasted {steps}{f' ({length})' if finding.ended_at else ''}."
    if period.until == attempt.ended_at:
        return f", and lasted {length}, until the attempt ended."
    if finding.ended_at is None:
        return f", and has lasted {length} so far."
    return f", and {'passed after' if finding.severity == 'info' else 'lasted'} {length}."


def course_of(finding: Finding, period: Period, report: Report) -> str:
    """Return the words after a finding's time, as in `12 s into attempt 0, and lasted 22 s`."""
    if (attempt := attempt_of(finding, report)) is None:
        return f"in attempt {finding.attempt}."
    if attempt.is_from_logs:
        return f"going by the last time stated in the log of attempt {attempt.attempt}."
    words = f"{seconds(max(period.since - attempt.started_at, 0))} into attempt {attempt.attempt}"
    words += "" if finding.step is None else f", at step {finding.step:,}"
    words += _length(finding, period, attempt) if period.length else "."
    if not period.is_failure and (delay := finding.noticed_at - period.since) > 0:
        words += f" It was noticed after {seconds(delay)}."
    if finding.cost_s and not period.is_stall:  # A stall's cost is its length.
        words += f" Cost to the job: {seconds(finding.cost_s)}."
    later = (each.training_at for each in report.attempts if each.attempt > attempt.attempt)
    if finding.severity == "error" and (resumed := next(filter(None, later), None)):
        words += f" Training resumed {seconds(max(resumed - period.since, 0))} after it began."
    return words

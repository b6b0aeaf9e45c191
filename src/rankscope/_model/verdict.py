"""How an attempt ended, and who is to blame."""

from typing import Literal

from rankscope._model.codec import Struct
from rankscope._model.finding import Failure, Finding

Blame = Literal["culprit", "suspect", "victim", "none"]


class Culprit(Struct):
    rank: int | None
    host: str
    cause: str
    detail: str
    certain: bool

    @staticmethod
    def of(finding: Finding) -> "Culprit | None":
        if not finding.ranks:
            return None
        failure = finding.details_as(Failure) or Failure()
        cause, detail = failure.cause or finding.kind, failure.detail or finding.summary
        host = finding.hosts[0] if finding.hosts else ""
        return Culprit(finding.ranks[0], host, cause, detail, finding.certain)


class Verdict(Struct):
    status: str
    summary: str
    culprit: Culprit | None = None
    hint: str | None = None
    findings: list[Finding] = []
    """Those that still stand at the end, the root cause first."""
    cause: Finding | None = None
    """The one that `summary` tells of."""

    def tells_of(self, finding: Finding) -> bool:
        cause = self.cause
        return cause is not None and finding.identity in (cause.identity, cause.includes)

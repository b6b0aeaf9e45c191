"""How the supervisors of one attempt hear of each other, and what they say."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, NamedTuple, Protocol

from rankscope._diagnosis.evidence import Rank
from rankscope._diagnosis.finding import Finding
from rankscope._diagnosis.verdict import Culprit, Verdict

VERSION = 1


class Exchange(Protocol):
    """A place to leave JSON under a key. No call waits for more than a few seconds, or raises."""

    @property
    def connected(self) -> bool: ...

    def post(self, key: str, message: Any) -> None: ...

    def read(self, keys: Sequence[str]) -> dict[str, Any]:
        """The messages that exist."""

    def close(self) -> None: ...


class NoExchange:
    """For a job of one node, or one whose nodes cannot reach each other."""

    connected = False

    def post(self, key: str, message: Any) -> None:
        pass

    def read(self, keys: Sequence[str]) -> dict[str, Any]:
        return {}

    def close(self) -> None:
        pass


class NodeStatus(NamedTuple):
    """What each node posts. Its size depends on the node's own ranks and on nothing else."""

    serial: int
    ranks: Sequence[Rank]
    stop_reason: str | None = None
    ended: bool = False

    def to_json(self) -> dict[str, Any]:
        return self._asdict() | {"version": VERSION, "ranks": [r.to_json() for r in self.ranks]}

    @staticmethod
    def from_json(fields: dict[str, Any]) -> "NodeStatus":
        ranks = [Rank.from_json(each) for each in fields["ranks"]]
        return NodeStatus(fields["serial"], ranks, fields["stop_reason"], fields["ended"])


class JobStatus(NamedTuple):
    """What the leader posts."""

    serial: int = 0
    usual_share: float | None = None
    stragglers: Sequence[int] = ()
    hung: Sequence[int] | None = None
    """The suspects, while the job is stalled."""
    verdict: Verdict | None = None
    wants_detail: bool = False
    """A stall is abnormal, and ranks that wait on a device should say for what."""

    def to_json(self) -> dict[str, Any]:
        verdict: Any = self.verdict and self.verdict._asdict() | {
            "findings": [asdict(each) | {"evidence": {}} for each in self.verdict.findings]
        }
        return self._asdict() | {"version": VERSION, "verdict": verdict}

    @staticmethod
    def from_json(fields: dict[str, Any]) -> "JobStatus":
        found = JobStatus(*(fields[name] for name in JobStatus._fields))
        if (given := fields["verdict"]) is None:
            return found
        culprit = given["culprit"] and Culprit(*given["culprit"])
        findings = [Finding(**each) for each in given["findings"]]
        return found._replace(verdict=Verdict(**given | {"culprit": culprit, "findings": findings}))

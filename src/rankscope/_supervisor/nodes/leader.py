"""Putting all nodes' statuses together, and keeping the job's findings up to date.

Node 0 is the leader. A node that is cut off from it leads itself, with what it can see.
"""

from collections.abc import Mapping, Sequence
from typing import Protocol

from rankscope._base.job import launch
from rankscope._diagnosis import goodput
from rankscope._diagnosis.paces import usual_own_s
from rankscope._diagnosis.verdict import decide, diagnose, is_cause
from rankscope._model.codec import replace
from rankscope._model.evidence import Evidence, LostNode, Rank
from rankscope._model.finding import Finding, Identity
from rankscope._model.nodes import JobStatus, NodeStatus, OpenFinding, Placement, Stall
from rankscope._model.parts.timing import Timing
from rankscope._model.verdict import Verdict
from rankscope._supervisor.clock import Clock
from rankscope._supervisor.nodes.dump_policy import DumpPolicy

# A finding passes only after this long, since workers also move briefly as they die of a timeout.
_RECOVERY_S = 4.0


class Listener(Protocol):
    def finding_began(self, finding: Finding, final: bool) -> None: ...

    def cost_changed(self, finding: Finding, final: bool) -> None: ...

    def finding_ended(self, finding: Finding, final: bool) -> None: ...


class Leader:
    def __init__(
        self, place: Placement, hang_timeout: float, period: float, listener: Listener, clock: Clock
    ) -> None:
        self._place, self._hang_timeout, self._period = place, hang_timeout, period
        self._listener, self._clock = listener, clock
        self.silent_after = max(5.0, 4 * period)
        self._nodes: dict[int, NodeStatus] = {}
        self._heard_at: dict[int, float] = {}
        self._open: dict[Identity, Finding] = {}
        self._missed_at: dict[Identity, tuple[float, float]] = {}
        self._told: dict[Identity, Finding] = {}
        self._past_stalls: list[Stall] = []
        self._dumps = DumpPolicy()
        self._serial = 0

    def hear(self, statuses: Mapping[int, NodeStatus]) -> None:
        for node, status in statuses.items():
            if node not in self._nodes or status.serial != self._nodes[node].serial:
                self._nodes[node], self._heard_at[node] = status, self._clock.monotonic()

    @property
    def heard_all_ends(self) -> bool:
        return sum(status.ended for status in self._nodes.values()) == self._place.nodes

    def _evidence(self, final: bool, hears_others: bool = True) -> Evidence:
        ranks: list[Rank] = []
        lost = []
        for node, status in self._nodes.items():
            age = self._clock.monotonic() - self._heard_at[node]
            if status.ended:  # It has been idle ever since.
                ranks += [r if final else replace(r, idle_s=r.idle_s + age) for r in status.ranks]
            elif age <= self.silent_after:
                ranks += status.ranks
            elif hears_others:
                ranks += [Rank(r.rank, r.host, "silent", r.idle_s + age) for r in status.ranks]
                host = status.ranks[0].host if status.ranks else ""
                lost.append(LostNode(node, host, [r.rank for r in status.ranks]))
        reasons = {status.stop_reason for status in self._nodes.values()}
        return Evidence(
            ranks,
            self._place.world_size,
            self._place.attempt,
            self._clock.time(),
            self._hang_timeout,
            self._period,
            final,
            frozenset(reason for reason in reasons if reason and reason != "failed"),
            lost,
            list(self._open.values()),
            is_requeued=bool(launch.requeues()),
        )

    def assess(self, hears_others: bool) -> JobStatus:
        evidence = self._evidence(False, hears_others)
        if not any(status.stop_reason for status in self._nodes.values()):  # No node is stopping.
            self._update(diagnose(evidence), final=False)
        status = self._status(evidence, None)
        return replace(
            status,
            usual_by_group=_usual_by_group(evidence),
            wants_dumps=self._dumps.is_due(evidence),
        )

    def hand_back(self, job: JobStatus) -> None:
        """This node hears node 0 again. End each finding that it made while it was cut off.

        One that still holds stays open until node 0 reports it too.
        """
        for finding in list(self._open.values()):
            is_reported = (finding.kind, finding.severity) in job.findings
            if job.verdict or is_reported or (finding.is_stall and job.hung is not None):
                self._end(finding, self._clock.time(), final=bool(job.verdict), replaced=True)
        if self._open:
            found = diagnose(self._evidence(False, hears_others=False))
            self._update([each for each in found if each.identity in self._open], final=False)

    def conclude(self, hears_others: bool) -> JobStatus:
        verdict = decide(evidence := self._evidence(True, hears_others))
        self._update(verdict.findings, final=True, recovered=verdict.status == "succeeded")
        return self._status(evidence, verdict)

    def _status(self, evidence: Evidence, verdict: Verdict | None) -> JobStatus:
        self._serial += 1
        findings = self._open.values()
        stragglers = [finding.ranks[0] for finding in findings if finding.kind == "straggler"]
        hung = next((finding.ranks[:64] for finding in findings if finding.is_stall), None)
        failing = any(status.stop_reason in ("failed", "hang") for status in self._nodes.values())
        return JobStatus(
            self._serial,
            stragglers=stragglers,
            hung=hung,
            verdict=verdict,
            failing=failing,
            nodes_heard=len(self._nodes),
            training=goodput.training_so_far(evidence),
            stalls=[*self._past_stalls, *goodput.stalls_in(findings)],
            findings=[OpenFinding(finding.kind, finding.severity) for finding in findings],
        )

    def _update(self, found: Sequence[Finding], final: bool, recovered: bool = True) -> None:
        now, current = self._clock.monotonic(), {finding.identity for finding in found}
        has_cause = any(map(is_cause, found))
        for identity, finding in list(self._open.items()):
            if identity in current:
                self._missed_at.pop(identity, None)
                continue
            since, at = self._missed_at.setdefault(identity, (now, self._clock.time()))
            replaced = (has_cause and is_cause(finding)) or not recovered
            if replaced or final or now - since >= _RECOVERY_S:
                self._end(finding, at, final, replaced)
        for finding in found:
            known = self._open.get(finding.identity)
            if known is None or _gist(known) != _gist(finding):
                self._open[finding.identity] = self._told[finding.identity] = finding
                self._listener.finding_began(finding, final)
            elif not is_cause(finding):  # A cause keeps the words in which it was first told.
                self._open[finding.identity] = finding
                self._tell_again(finding, final, is_last_time=final)

    def _end(self, finding: Finding, at: float, final: bool, replaced: bool) -> None:
        self._tell_again(finding, final, is_last_time=True)
        del self._open[finding.identity], self._told[finding.identity]
        self._missed_at.pop(finding.identity, None)
        passed = finding.passed(at, replaced)
        self._past_stalls += goodput.stalls_in([passed])
        self._listener.finding_ended(passed, final)

    def _tell_again(self, finding: Finding, final: bool, is_last_time: bool) -> None:
        """A cost grows all the time, so it is reported only when it has doubled, and at the end."""
        told = self._told[finding.identity]
        if finding.cost_s is None or is_last_time:
            is_news = (finding.cost_s, finding.ended_at) != (told.cost_s, told.ended_at)
        else:
            is_news = finding.cost_s > 2 * (told.cost_s or 0.0)
        if is_news:
            self._told[finding.identity] = finding
            self._listener.cost_changed(finding, final)


def _usual_by_group(evidence: Evidence) -> dict[str, float]:
    groups = ([rank for rank, _ in group] for group in evidence.by_role(Timing))
    found = {ranks[0].peer_group: usual_own_s(Evidence(ranks, len(ranks))) for ranks in groups}
    return {group: own_s for group, own_s in found.items() if own_s is not None}


def _gist(finding: Finding) -> tuple[object, ...]:
    """If any of this changes, the finding is announced again."""
    return finding.kind, list(finding.ranks), finding.certain

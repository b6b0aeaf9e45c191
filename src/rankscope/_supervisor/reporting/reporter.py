"""Reporting one attempt: its events and spans, the console, and the webhook."""

import time
from collections import Counter
from collections.abc import Sequence
from typing import TypeVar

from rankscope._base import names
from rankscope._base.errors import warn
from rankscope._base.records import DEBUG, ERROR, INFO, WARN, Attributes, SpanEvent, SpanRef
from rankscope._base.text import plural, seconds
from rankscope._base.values import MAX_TEXT
from rankscope._diagnosis import exits
from rankscope._diagnosis.goodput import AttemptTime
from rankscope._diagnosis.verdict import blame_of
from rankscope._model import codec, events
from rankscope._model.codec import replace
from rankscope._model.evidence import Rank
from rankscope._model.finding import Finding, Waits
from rankscope._model.messages import NodeStacks
from rankscope._model.nodes import JobStatus, OpenFinding, Placement, Training
from rankscope._model.parts.timing import Straggling
from rankscope._model.verdict import Culprit, Verdict
from rankscope._supervisor.reporting.time_spent import TimeSpent
from rankscope._supervisor.reporting.timeline import Timeline, traces_node, traces_workers
from rankscope._supervisor.reporting.webhook import Webhook

T = TypeVar("T", Rank, NodeStacks)


class AttemptReporter:
    def __init__(
        self,
        place: Placement,
        host: str,
        timeline: Timeline,
        webhook: Webhook | None,
        time_spent: TimeSpent,
    ) -> None:
        self.place = place
        self.verdict: Verdict | None = None
        self.ref = timeline.ref("attempt", place.attempt)
        self.node_ref = timeline.ref("node", *place[:2]) if traces_node(place) else self.ref
        self.gauge = timeline.gauge
        self._host, self._timeline, self._webhook = host, timeline, webhook
        self._started_ns = self._ended_ns = time.time_ns()
        self._reason: str | None = None
        self._time_spent = time_spent
        self._kinds_shown: set[OpenFinding] = set()
        self._unreported: list[tuple[Rank, SpanRef, Attributes]] = []

    def mask(self, value: T) -> T:
        """A copy of something from the model, with the secrets in its texts masked."""
        masked = self._timeline.cleaner.masker.mask_data(codec.to_plain(value))
        return codec.from_plain(type(value), masked)

    def attempt_started(self, ranks: Sequence[int], is_first: bool) -> None:
        place, timeline = self.place, self._timeline
        body = f"attempt {place.attempt} starts {plural(place.world_size, 'rank')}"
        facts = place.attributes() | {names.NODES: place.nodes, names.RANKS: list(ranks)}
        event = timeline.event(names.ATTEMPT_START, body, facts, self.node_ref)
        if is_first:
            name, job = f"attempt {place.attempt}", timeline.ref("job")
            timeline.span(name, job, {names.ATTEMPT: place.attempt}, ref=self.ref)
        if traces_node(place):
            name = f"node {place.node_rank} ({self._host})"
            timeline.span(name, self.ref, place.attributes(), ref=self.node_ref, events=(event,))
        timeline.gauge(names.JOB_ATTEMPT, place.attempt, {})

    def worker_started(self, rank: int) -> SpanRef:
        if not traces_workers(self.place):
            return self.node_ref
        facts = self.place.attributes() | {names.RANK: rank}
        return self._timeline.span(f"rank {rank}", self.node_ref, facts)

    # Findings

    def show(self, job: JobStatus) -> None:
        """Export the job's gauges. Every node does so, so that losing one leaves no gap."""
        counts = Counter(job.findings)
        self._kinds_shown |= counts.keys()
        for shown in self._kinds_shown:
            labels = {
                f"{names.FINDING_PREFIX}kind": shown.kind,
                f"{names.FINDING_PREFIX}severity": shown.severity,
            }
            self.gauge(names.JOB_FINDINGS, counts[shown], labels)
        self._time_spent.show(
            self.place.attempt, AttemptTime(time.time(), job.training or Training(), job.stalls)
        )

    def cost_changed(self, finding: Finding, final: bool) -> None:
        self._record(finding, final)

    def _record(self, finding: Finding, final: bool) -> None:
        facts = events.of_finding(finding) | {names.FINDING_FINAL: final}
        facts |= {names.RANK: finding.ranks[0]} if finding.ranks else {}
        severity = events.SEVERITIES[finding.severity]
        self._timeline.event(names.FINDING, finding.summary, facts, self.ref, severity)

    def finding_began(self, finding: Finding, final: bool) -> None:
        self._record(finding, final)
        severity = events.SEVERITIES[finding.severity]
        if own := _own_event(finding):
            self._alarm(own[0], finding.summary, own[1], severity)
        masker = self._timeline.cleaner.masker
        said = masker.mask_now(f"{finding.summary.rstrip('.')}. {finding.advice}")
        if not final:  # Final findings are printed in the job's summary.
            warn(said)
        if self._webhook and (key := self._timeline.key):
            text = f"job {key.job_id}, attempt {finding.attempt}: {said}"
            self._webhook.post(
                text, {"job_id": key.job_id, **masker.mask_data(finding.public_fields())}
            )

    def finding_ended(self, finding: Finding, final: bool) -> None:
        assert finding.ended_at is not None
        replaced = finding.was_replaced
        pause = finding.ended_at - finding.began_at
        body = f"{'replaced' if replaced else 'over'}: {finding.summary}"
        if finding.is_stall and not replaced:
            body = f"progress resumed after {seconds(pause)}"
            self._alarm(names.HANG_END, body, {names.HANG_IDLE: pause}, INFO)
        elif finding.kind == "straggler":
            body = f"rank {finding.ranks[0]} keeps up again: {finding.summary}"
            self._alarm(names.STRAGGLER_END, body, {names.RANK: finding.ranks[0]}, INFO)
        facts = events.of_finding(finding) | {names.FINDING_FINAL: final}
        del facts[names.FINDING_EVIDENCE], facts[names.FINDING_EVIDENCE_TYPE]
        self._timeline.event(names.FINDING_END, body, facts, self.ref)
        if not replaced:
            warn(self._timeline.cleaner.masker.mask_now(body))

    def _alarm(self, name: str, body: str, attributes: Attributes, severity: int) -> None:
        facts = {names.ATTEMPT: self.place.attempt} | attributes
        self._timeline.alarm(name, body, facts, self.ref, severity)

    # The end

    def workers_ended(
        self, ended: Sequence[tuple[Rank, SpanRef, Attributes]], reason: str | None
    ) -> None:
        self._ended_ns, self._reason, self._unreported = time.time_ns(), reason, list(ended)
        for rank, span, _ in ended:  # Now, in case this process is killed before the verdict.
            while len(text := codec.to_json(rank)) > MAX_TEXT and rank.parts:
                rank = replace(rank, parts=rank.parts.without_largest())
            facts = self.place.attributes() | {names.RANK: rank.rank, names.EVIDENCE_JSON: text}
            facts[names.EVIDENCE_VERSION] = 2
            body = f"the last evidence on rank {rank.rank}"
            self._timeline.event(names.EVIDENCE, body, facts, span, DEBUG, self._ended_ns)
        if reason is None:  # No need to wait for the other nodes, which may run for long yet.
            self._report_exits(Verdict("succeeded", ""))

    def _report_exits(self, verdict: Verdict) -> None:
        unreported, self._unreported = self._unreported, []
        for rank, span, texts in unreported:
            assert rank.exit
            part = blame_of(rank.exit, verdict)
            facts = self.place.attributes() | events.of_exit(rank.exit) | {names.VERDICT: part}
            if name := exits.signal_name(rank.exit.code):
                facts[names.EXIT_SIGNAL] = name
            at_fault = part in ("culprit", "suspect")
            severity = ERROR if at_fault else WARN if part == "victim" else INFO
            body = f"{rank.name} {exits.describe(rank.exit)}"
            event = self._timeline.event(
                names.WORKER_EXIT, body, facts | texts, span, severity, self._ended_ns
            )
            if traces_workers(self.place) or part == "culprit":
                name = f"rank {rank.rank} {rank.exit.ending.replace('_', ' ')}"
                self._finish_span(name, span, facts, body if at_fault else None, event)

    def _finish_span(
        self, name: str, parent: SpanRef, facts: Attributes, error: str | None, event: SpanEvent
    ) -> None:
        since, until = self._started_ns, self._ended_ns
        self._timeline.span(
            name, parent, facts, since_ns=since, until_ns=until, error=error, events=(event,)
        )

    def attempt_ended(self, verdict: Verdict) -> None:
        if self._ended_ns == self._started_ns:
            self._ended_ns = time.time_ns()
        self._report_exits(verdict)
        place, failed = self.place, verdict.status == "failed"
        facts = place.attributes() | {names.STATUS: verdict.status, names.SUMMARY: verdict.summary}
        facts |= {names.STOP_REASON: self._reason} if self._reason else {}
        facts |= events.of_culprit(verdict.culprit)
        body = f"attempt {place.attempt}: {verdict.summary}"
        severity = ERROR if failed else INFO
        event = self._timeline.event(
            names.ATTEMPT_END, body, facts, self.node_ref, severity, self._ended_ns
        )
        if place.node_rank == 0:
            name = f"attempt {place.attempt} {verdict.status}"
            self._finish_span(name, self.ref, facts, body if failed else None, event)
        if verdict.status == "succeeded":
            self._time_spent.note_success(place.attempt)
        self.verdict = verdict


def _own_event(finding: Finding) -> tuple[str, Attributes] | None:
    """A stall and a straggler also get an event with flat attributes, for alerts and traces."""
    if finding.is_stall and (waits := finding.details_as(Waits)):
        culprit = Culprit.of(finding)
        return names.HANG, {
            names.HANG_IDLE: waits.idle_s,
            names.HANG_SUSPECTS: finding.ranks,
            names.HANG_GROUPS: codec.to_plain(waits.stacks),
            **(events.of_culprit(culprit) | {names.RANK: culprit.rank} if culprit else {}),
        }
    if late := finding.details_as(Straggling):
        return names.STRAGGLER, {
            names.RANK: finding.ranks[0],
            names.CULPRIT_HOST: finding.hosts[0],
            names.LAG: late.lag_s,
            names.LAG_SHARE: late.share,
            **({names.FUNCTION: late.function} if late.function else {}),
        }
    return None

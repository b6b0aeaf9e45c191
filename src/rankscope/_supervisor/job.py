"""One launch on one node, from its start to its last line."""

import math
import os
import shlex
import time
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path

from rankscope._base import names, settings
from rankscope._base.console import say
from rankscope._base.errors import Guard, warn_once
from rankscope._base.job import launch
from rankscope._base.records import ERROR, INFO, WARN, Attributes, SpanRef
from rankscope._base.state import process
from rankscope._base.system.threads import Deadline
from rankscope._diagnosis import signatures
from rankscope._diagnosis.detectors import stopped
from rankscope._export.journal import directories
from rankscope._model.evidence import Stop
from rankscope._model.finding import Finding
from rankscope._model.job_key import JobKey
from rankscope._model.nodes import Placement
from rankscope._model.verdict import Verdict
from rankscope._supervisor import own_signatures
from rankscope._supervisor.attempt import Attempt, NodeSetup
from rankscope._supervisor.nodes.exchange import Exchange
from rankscope._supervisor.output.streams import Exporter, Streams
from rankscope._supervisor.reporting.reporter import AttemptReporter
from rankscope._supervisor.reporting.time_spent import TimeSpent
from rankscope._supervisor.reporting.timeline import Timeline, traces_node
from rankscope._supervisor.reporting.webhook import Webhook
from rankscope._supervisor.supervisor import Policy
from rankscope._supervisor.workers.status_server import StatusServer
from rankscope._telemetry.pipeline import Pipeline

# How long the job's end waits for the other nodes' last statuses, and for the webhook.
_LAST_SETTLE_S, _LAST_POST_S = 2.0, 1.0
_SUMMARY_LINES = 5


def _launched_at() -> float:
    """When the allocation began, if Slurm says so, and otherwise when this process did."""
    now = time.time()
    try:  # Importing torch takes seconds, which were not spent in the queue.
        ticks = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19])
        began = now - time.clock_gettime(time.CLOCK_BOOTTIME) + ticks / os.sysconf("SC_CLK_TCK")
    except (OSError, ValueError):
        began = now
    return min(launch.number("SLURM_JOB_START_TIME") or now, began, now)


class Job:
    @staticmethod
    def on(pipeline: Pipeline, command: Sequence[str], journal: str, report_on: str) -> "Job":
        """A job that is recorded through this pipeline. The last line points to `report_on`."""
        try:
            own = own_signatures.load()
        except own_signatures.BadSignatures as problem:  # The job matters more than they do.
            own = ""
            warn_once(str(problem))
        pipeline.masker.spared = signatures.phrases()
        parts = (pipeline.cleaner, pipeline.tracer, pipeline.registry)
        timeline = Timeline(*parts, pipeline.send_event, pipeline.send_spans)
        chosen = pipeline.settings
        policy = Policy(settings.hang_timeout(), settings.fails_on_hang())
        exporter = Exporter(pipeline.identity, chosen, pipeline.masker, pipeline.congested)
        node = NodeSetup(exporter, policy, journal)
        url = settings.webhook_url()
        job = Job(node, timeline, Webhook(url) if url else None, command, report_on)
        job._signatures = own
        return job

    def __init__(
        self,
        node: NodeSetup,
        timeline: Timeline,
        webhook: Webhook | None,
        command: Sequence[str],
        report_on: str,
    ) -> None:
        self.timeline = timeline
        self.status: str | None = None
        self._node, self._webhook, self._report_on = node, webhook, report_on
        self.exporter = node.exporter
        self.is_quiet = False
        """Another task of the job gives the verdict."""
        self._command = node.exporter.masker.command(command)
        self.why_waiting: Callable[[], Finding | None] | None = None
        """It is set during a rendezvous, which a signal may end without any exception."""
        self._setup_failure: Finding | None = None
        self._fatal_signal: int | None = None
        self._signatures = ""
        """The user's own. They are recorded, since `rankscope report` judges the job again."""
        self._started_ns = time.time_ns()
        self._unsettled: list[Attempt] = []
        self._latest: deque[AttemptReporter] = deque(maxlen=_SUMMARY_LINES)
        self._error, self._time_spent = "", TimeSpent(timeline)
        process.on_exit.append(self._on_exit)

    @property
    def ref(self) -> SpanRef:
        return self.timeline.ref("job")

    @property
    def attempt(self) -> Attempt | None:
        return self._unsettled[-1] if self._unsettled else None

    def start(self, key: JobKey, is_first: bool) -> None:
        """Called once the nodes have agreed on the job's id. The first sends the root span."""
        timeline = self.timeline
        if timeline.key is not None:
            return
        self.exporter.identity.update({names.JOB_ID: key.job_id})
        timeline.begin(key)
        facts = {names.COMMAND: self._command}
        body = f"job {key.job_id} starts: {self._command}"
        own: Attributes = {names.SIGNATURES: self._signatures} if self._signatures else {}
        own[names.LAUNCHED_AT] = _launched_at()
        event = timeline.event(names.JOB_START, body, facts | own, self.ref, INFO, self._started_ns)
        if is_first:
            outer = SpanRef(key.trace_id, key.outer_span_id)
            timeline.span(
                "job", outer, facts, ref=self.ref, until_ns=event.time_ns, events=(event,)
            )

    def rename(self, job_id: str) -> None:
        """Set the id before `start`, so that early lines already carry it."""
        if self.timeline.key is None and self.exporter.identity.attributes[names.JOB_ID] != job_id:
            self.exporter.identity.update({names.JOB_ID: job_id})

    def abandon(self) -> None:
        """Another supervisor has taken over the job, and reports it."""
        process.on_exit.remove(self._on_exit)

    def set_state(self, state: str) -> None:
        if key := self.timeline.key:
            trace = {names.TRACE_ID: f"{key.trace_id:032x}"}
            self.timeline.gauge(names.JOB_STATE, names.JOB_STATES[state], trace)

    def begin_attempt(
        self,
        place: Placement,
        ranks: Sequence[int],
        exchange: Exchange,
        is_first: bool,
        shared: tuple[StatusServer, Streams] | None = None,
    ) -> Attempt:
        host = self.exporter.identity.attributes[names.HOST]
        reporter = AttemptReporter(place, host, self.timeline, self._webhook, self._time_spent)
        reporter.attempt_started(ranks, is_first)
        if self._webhook and place.node_rank == 0:  # The other nodes seldom have a finding.
            self._webhook.start()
        attempt = Attempt(self._node, reporter, exchange, shared)
        self._unsettled = [*(each for each in self._unsettled if not each.is_over), attempt]
        self._latest.append(reporter)
        self.set_state("running")
        return attempt

    def _report_setup_failure(self, finding: Finding) -> None:
        """The next attempt could not even begin."""
        self.start(JobKey.new(), is_first=True)
        finding.attempt = self._latest[-1].place.attempt + 1 if self._latest else 0
        host, place = (
            self.exporter.identity.attributes[names.HOST],
            Placement(finding.attempt, 0, 1, 0),
        )
        reporter = AttemptReporter(place, host, self.timeline, self._webhook, self._time_spent)
        reporter.finding_began(finding, final=True)
        self._setup_failure = finding

    def end(self, status: str, error: str = "", settle_s: float = _LAST_SETTLE_S) -> None:
        if self.status:
            return
        self.status, self._error = status, error
        with Guard("reporting the failed rendezvous"):
            if self.why_waiting and (finding := self.why_waiting()):
                self._report_setup_failure(finding)
        fallback = self._fallback_verdict(status, error)
        settled = [attempt.conclude(fallback, settle_s) for attempt in self._unsettled]
        Deadline(settle_s + 3).wait(*settled)
        # As the workers themselves would have, wait for a console that is slow to read.
        patience = _LAST_SETTLE_S / 2 if status == "cancelled" else math.inf
        Deadline(patience).wait(*(attempt.output_shown for attempt in self._unsettled))
        last = self._latest[-1] if self._latest else None
        if last and last.verdict and status == "succeeded" and last.verdict.status == "failed":
            self.status = status = "failed"  # A worker failed on another node.
        self.start(JobKey.new(), is_first=True)
        self.set_state(status)
        facts = {names.STATUS: status} | ({names.EXCEPTION_MESSAGE: error} if error else {})
        body = f"job {status}{': ' if error else ''}{error}"
        severity = {"failed": ERROR, "cancelled": WARN}.get(status, INFO)
        event = self.timeline.event(names.JOB_END, body, facts, self.ref, severity)
        if last is None or last.place.node_rank == 0:
            failure = body if status == "failed" else None
            since = self._started_ns
            self.timeline.span(
                f"job {status}", self.ref, facts, since_ns=since, error=failure, events=(event,)
            )
        if self._webhook:
            Deadline(_LAST_POST_S).wait(self._webhook.is_idle)
            self._webhook.close()

    def _fallback_verdict(self, status: str, error: str) -> Verdict:
        """A signal that the launcher does not handle kills it, with its workers still running."""
        if not (self._fatal_signal and self.attempt):
            return Verdict(status, error or f"the launcher reports that it {status}")
        found = stopped.finding_of(Stop(self._fatal_signal))
        found.detector, found.attempt = "stopped", self.attempt.place.attempt
        found.began_at = found.noticed_at = time.time()
        return Verdict(status, found.summary, findings=[found], cause=found)

    def _on_exit(self, fatal_signal: int | None) -> None:
        self._fatal_signal = fatal_signal
        self.end("cancelled")
        last = self._latest[-1] if self._latest else None
        events = self.timeline.take_loose_events()
        if events and (last is None or traces_node(last.place)):
            parent = last.node_ref if last else self.ref
            self.timeline.span("agent", parent, {}, since_ns=events[0].time_ns, events=events)
        for line in [] if self.is_quiet else self._summary():
            say(self.exporter.masker.mask_now(line))

    def _summary(self) -> list[str]:
        key = self.timeline.key
        error = f": {self._error}" if self._error else ""
        role = self.exporter.identity.attributes.get(names.ROLE, "default")
        name = (key.job_id if key else "") + (f" (role {role})" if role != "default" else "")
        lines = [f"job {name} {self.status}{error}"]
        advice = None
        for reporter in self._latest:
            if verdict := reporter.verdict:
                lines.append(f"attempt {reporter.place.attempt}: {verdict.summary}")
                findings = [each for each in verdict.findings if each.severity != "info"]
                others = [each for each in findings if not verdict.tells_of(each)]
                lines += [each.headline for each in others[:_SUMMARY_LINES]]
                advice = verdict.hint or (findings[0].advice if findings else advice)
        if self._setup_failure:
            lines, advice = [*lines, self._setup_failure.summary], self._setup_failure.advice
        lines += [advice] if advice else []
        whole = launch.given_job_id() or (launch.scheduler_id() if launch.requeues() else "")
        if self._report_on and whole:
            root = shlex.quote(str(directories.root_of(self._node.journal)))
            lines.append(f"for the whole job: rankscope report {root} --job {shlex.quote(whole)}")
        elif self._report_on:
            lines.append(f"for more: rankscope report {shlex.quote(self._report_on)}")
        return lines

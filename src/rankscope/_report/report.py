"""What happened to a job, pieced together from all of its nodes' lifecycle events."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from rankscope._base import names
from rankscope._base.errors import Guard
from rankscope._base.text import plural, seconds
from rankscope._diagnosis import goodput
from rankscope._diagnosis.verdict import TOLD_TO_STOP
from rankscope._model import codec, events
from rankscope._model.codec import replace
from rankscope._model.finding import Finding, StackRow, Waits
from rankscope._model.parts.hotspots import Hotspot
from rankscope._model.parts.progress import Numbering
from rankscope._model.parts.timing import Straggling
from rankscope._report import account, unwatched
from rankscope._report.attempts import AttemptSummary, NodeRecords, summarize
from rankscope._report.costs import CheckpointAdvice, Cost, checkpoint_advice, costs
from rankscope._report.reading import numbering, profiles
from rankscope._report.reading.measurements import FunctionTiming, LastValue, Measurements, sample
from rankscope._report.reading.processes import Process, without_gc
from rankscope._report.reading.runs import Run
from rankscope._report.reading.steps import MeanStep
from rankscope._report.reading.throughput import Throughput
from rankscope._report.roles import RankLoad, RoleTime, role_times
from rankscope._supervisor import own_signatures

_MAX_HEADLINES = 12
_WINDING_DOWN_S = 30.0
# In a larger job, `@prof` timings and the user's metrics are read from only a sample of the ranks.
_MAX_RANKS_IN_FULL = 1_024
_RANKS_SAMPLED = 256
_UNWATCHED = "no rank here was watched by `rankscope run` or `rankscope exec`"
_INCOMPLETE = (
    "the record is incomplete: part of the journal could not be written, as on a full disk"
)


@dataclass
class Hang:
    attempt: int
    at: float
    idle_s: float
    rank: int | None
    summary: str
    resumed: bool
    groups: list[StackRow]


@dataclass
class Straggler:
    rank: int
    lag_s: float
    attempt: int
    function: str | None
    summary: str
    recovered: bool


class Headline(NamedTuple):
    text: str
    finding: Finding | None = None
    """The finding that the line is about, if any."""
    rest: str = ""
    """What the line says besides that finding."""
    is_hint: bool = False


@dataclass
class Report:
    """Its fields are the keys of `report --json`. Times are seconds since 1970."""

    job_id: str | None
    status: str | None
    headlines: list[Headline] = field(default_factory=list)
    command: str = ""
    trace_id: str = ""
    started_at: float = 0.0
    duration_s: float = 0.0
    restart_loss_s: float = 0.0
    attempts: list[AttemptSummary] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    """A finding that has passed is listed with the severity `info`."""
    hangs: list[Hang] = field(default_factory=list)
    stragglers: list[Straggler] = field(default_factory=list)
    phases: list[MeanStep] = field(default_factory=list)
    time: goodput.WallTime | None = None
    costs: list[Cost] = field(default_factory=list)
    checkpoint_advice: CheckpointAdvice | None = None
    launches: list[account.LaunchSummary] = field(default_factory=list)
    trials: list[account.TrialSummary] = field(default_factory=list)
    roles: list[RoleTime] = field(default_factory=list)
    """Empty unless the job has several."""
    role: str = ""
    """That of this world, if the job has several."""
    worlds: list["Report"] = field(default_factory=list)
    """The job's other worlds. `findings` in the JSON has theirs too."""
    hotspots: list[Hotspot] = field(default_factory=list)
    throughput: Throughput = field(default_factory=Throughput)
    stacks: dict[int, profiles.Samples] = field(default_factory=dict)
    """By rank. It is not in the JSON."""
    functions: list[FunctionTiming] = field(default_factory=list)
    metrics: list[LastValue] = field(default_factory=list)
    dropped: dict[str, int] = field(default_factory=dict)
    incomplete: bool = False
    """Some process had records that it could not write."""
    sampled_ranks: list[int] | None = None
    """In a large job, the only ranks whose functions, GPUs and own metrics were read."""

    loads: list[RankLoad] = field(default_factory=list)
    """It is left out of the JSON, which has `roles`."""

    def to_plain(self) -> codec.Plain:
        attempts = [
            {name: value for name, value in vars(each).items() if name != "verdict"}
            for each in self.attempts
        ]
        findings = [f.public_fields() for each in (self, *self.worlds) for f in each.findings]
        own = {"headlines": [each.text for each in self.headlines], "attempts": attempts}
        worlds = [each.to_plain() for each in self.worlds]
        public = {
            name: value for name, value in vars(self).items() if name not in ("loads", "stacks")
        }
        return codec.to_plain(public | own | {"findings": findings, "worlds": worlds})


def _hangs(findings: Sequence[Finding]) -> list[Hang]:
    return [
        Hang(
            each.attempt,
            each.noticed_at,
            waits.idle_s or 0.0,
            next(iter(each.ranks), None),
            each.summary,
            each.has_passed and not each.was_replaced,
            waits.stacks,
        )
        for each in sorted(findings, key=lambda finding: (finding.attempt, finding.noticed_at))
        if each.is_stall and (waits := each.details_as(Waits))
    ]


def _stragglers(findings: Sequence[Finding]) -> list[Straggler]:
    """Return the latest straggler finding of each rank."""
    found = {}
    for each in sorted(findings, key=lambda finding: finding.noticed_at):
        if late := each.details_as(Straggling):
            rank, recovered = each.ranks[0], each.has_passed or each.last_step is not None
            found[rank] = Straggler(
                rank, late.lag_s, each.attempt, late.function, each.summary, recovered
            )
    return sorted(found.values(), key=lambda straggler: (straggler.recovered, -straggler.lag_s))


def _status(nodes: Sequence[NodeRecords], attempts: Sequence[AttemptSummary]) -> str:
    if any(node.alive and node.end is None for node in nodes):
        return "running"
    last = attempts[-1] if attempts else None
    present = [n for n in nodes if last is None or n.named(names.ATTEMPT_START, last.attempt)]
    said = {node.end.attributes[names.STATUS] for node in present if node.end}
    said |= {"unknown" if node.incomplete else "lost" for node in present if not node.end}
    if "cancelled" in said and not (last and last.status == "failed" and "failed" in said):
        return "cancelled"
    if last and last.status == "succeeded" and "failed" in said:  # The command failed later.
        return "failed"
    if last and last.status != "rescaled" and not said <= {"lost", "unknown"}:
        return last.status
    return next(status for status in ("failed", "lost", "unknown", "succeeded") if status in said)


def _verdict_line(attempt: AttemptSummary) -> Headline:
    text = f"attempt {attempt.attempt}: {attempt.summary}"
    if attempt.verdict.cause is None:
        return Headline(text)
    rest = (
        f"attempt {attempt.attempt}: {TOLD_TO_STOP}"
        if attempt.status == "cancelled" and attempt.verdict.cause.is_stall
        else ""
    )
    return Headline(text, attempt.verdict.cause, rest)


def _headlines(report: Report, nodes: Sequence[NodeRecords]) -> list[Headline]:
    told = [each for each in report.attempts if each.has_news and each.status != "rescaled"]
    found = [_verdict_line(attempt) for attempt in told[-5:]]
    found += [Headline(hint, is_hint=True) for hint in {a.hint for a in report.attempts} if hint]
    verdicts = {attempt.attempt: attempt.verdict for attempt in report.attempts}
    # If many attempts had the same finding, the last one's is enough.
    others = {
        (each.kind, each.trial or 0, *each.ranks): each
        for each in report.findings
        if each.severity != "info"
        and not (each.attempt in verdicts and verdicts[each.attempt].tells_of(each))
    }
    found += [Headline(each.headline, each) for each in list(others.values())[-_MAX_HEADLINES:]]
    lines = []
    waiting = [
        node
        for node in nodes
        if node.alive
        and node.records
        and node.records[-1].name in (names.RENDEZVOUS_START, names.RENDEZVOUS_WAIT)
    ]
    if states := [
        n.records[-1].body for n in waiting if n.records[-1].name == names.RENDEZVOUS_WAIT
    ]:
        lines.append(states[0])
    elif waiting:
        since = seconds(max(time.time() - waiting[0].records[-1].time, 0))
        hosts = ", ".join(sorted({node.host for node in waiting})[:8])
        lines.append(f"{plural(len(waiting), 'node')} waiting in rendezvous for {since}: {hosts}")
    errors = {
        node.end.attributes.get(names.EXCEPTION_MESSAGE): node.host for node in nodes if node.end
    }
    lines += [f"launcher on host {host}: {error}" for error, host in errors.items() if error][:3]
    lines += [_INCOMPLETE] if report.incomplete else []
    return list({each.text: each for each in (*found, *map(Headline, lines))}.values())


def _restart_loss(attempts: Sequence[AttemptSummary], first_step: dict[int, float]) -> float:
    """Add up the time from each attempt's end to the next one's first step, or else its start."""
    return sum(
        max(first_step.get(after.attempt, after.started_at) - before.ended_at, 0.0)
        for before, after in pairwise(attempts)
        if before.ended_at
    )


def _sampled(processes: Sequence[Process], findings: Sequence[Finding]) -> list[int] | None:
    ranks = sorted({process.rank for process in processes if process.rank is not None})
    if len(ranks) <= _MAX_RANKS_IN_FULL:
        return None
    blamed = (rank for finding in findings for rank in finding.ranks[:8])
    return sorted({*ranks[:2], *blamed, *sample(ranks, _RANKS_SAMPLED)})


def _measure(report: Report, processes: Sequence[Process]) -> Measurements:
    measured = Measurements({None, *report.sampled_ranks} if report.sampled_ranks else None)
    for process in sorted(processes, key=lambda each: (each.is_agent, each.last_write_ns)):
        measured.add(process)
    report.functions, report.metrics = measured.timings(), measured.values()
    report.dropped, report.phases = measured.dropped, measured.steps.phases()
    report.stacks = profiles.by_rank(processes, report.sampled_ranks or ())
    report.hotspots = profiles.joined(report.stacks.values()).hotspots()
    report.throughput = measured.throughput.result()
    return measured


def _account(
    report: Report,
    findings: Sequence[Finding],
    measured: Measurements,
    processes: Sequence[Process],
) -> None:
    """Work out where the job's time went, and how far each attempt got."""
    began, ended = report.started_at, report.started_at + report.duration_s
    numberings, times = numbering.of_attempts(processes), []
    for each in report.attempts:
        training = measured.steps.training(each.attempt, numberings.get(each.attempt, Numbering()))
        stalls = goodput.stalls_in(f for f in findings if f.attempt == each.attempt)
        has_succeeded = each.status == "succeeded"
        times.append(goodput.AttemptTime(each.ended_at or ended, training, stalls, has_succeeded))
        account.note_steps(each, training)
        report.trials += account.trials(each, training)
    queues = [(each.started_at - each.queued_s, each.started_at) for each in report.launches]
    report.time = goodput.split(began, ended, times, queues)
    report.costs = costs(report.attempts, [*goodput.split_attempts(began, times, queues)], findings)
    report.checkpoint_advice = checkpoint_advice(report.attempts, times)
    report.loads = measured.steps.loads(processes)
    report.roles = role_times([report.loads])


@without_gc()
def build_report(
    job_id: str | None, processes: Sequence[Process], every_rank: bool = False
) -> Report:
    report = Report(job_id, None, incomplete=any(process.incomplete for process in processes))
    agents = [NodeRecords(process) for process in processes if process.is_agent]
    nodes = [node for node in agents if node.records]
    records = sorted((r for node in nodes for r in node.records), key=lambda record: record.time)
    numbers = {r.attributes[names.ATTEMPT] for r in records if r.name == names.ATTEMPT_START}
    now = time.time()
    own = (record.attributes.get(names.SIGNATURES) for record in records)
    with Guard("reading the job's own signatures"):
        own_signatures.use(next(filter(None, own), ""))
    summaries = [summarize(number, nodes, now) for number in sorted(numbers)]
    findings = [finding for _, found in summaries for finding in found]
    # Every node reports a rendezvous that failed. No attempt follows it.
    unstarted = (
        r for r in records if r.name == names.FINDING and r.attributes[names.ATTEMPT] not in numbers
    )
    findings += [events.to_finding(record.attributes) for record in list(unstarted)[:1]]
    report.sampled_ranks = None if every_rank else _sampled(processes, findings)
    measured = _measure(report, processes)
    if not records:
        report.status = "running" if any(process.alive for process in processes) else None
        found = unwatched.findings(processes)
        report.findings = found
        failing = {timing.rank for timing in report.functions if timing.failures}
        raised = [Headline(each.headline, each) for each in found]
        raised = raised or [Headline(text) for text in unwatched.failed_calls(processes, failing)]
        report.headlines = [*raised, Headline(_UNWATCHED + ("" if raised else ": no verdict"))]
        report.headlines += [Headline(_INCOMPLETE)] if report.incomplete else []
        report.started_at = min(process.first_write for process in processes)
        return report
    report.attempts = [summary for summary, _ in summaries]
    report.findings = [replace(f, severity="info") if f.has_passed else f for f in findings]
    report.hangs = _hangs(findings)
    report.stragglers = _stragglers(findings)
    report.status = _status(nodes, report.attempts)
    report.headlines = _headlines(report, nodes)
    report.launches = account.launches(nodes)
    queued_s = sum(each.queued_s for each in report.launches)
    report.restart_loss_s = max(_restart_loss(report.attempts, measured.first_step) - queued_s, 0)
    report.started_at = records[0].time
    ended = now if report.status == "running" else max(node.last_heard for node in nodes)
    report.duration_s = max(ended - report.started_at, 0.0)
    _account(report, findings, measured, processes)
    if start := next((record for record in records if record.name == names.JOB_START), None):
        report.command, report.trace_id = start.attributes[names.COMMAND], start.trace_id
    return report


def outline(run: Run) -> Report | None:
    """Build a quick report from the supervisors' records alone: the verdict and the findings."""
    processes = run.processes(workers=not run.is_watched)
    return whole_report(run, processes, is_outline=True) if processes else None


def _fails_the_job(world: Report, first: Report) -> bool:
    """A server is often just killed when the training is done, or about to be."""
    last = world.attempts[-1] if world.attempts else None
    if not (last and last.status == "failed" and (cause := last.verdict.cause)):
        return world.status == "failed" and last is None
    was_killed = last.culprit is not None and last.culprit.cause == "signal"
    return cause.began_at < first.started_at + first.duration_s - was_killed * _WINDING_DOWN_S


def whole_report(
    run: Run, processes: Sequence[Process], every_rank: bool = False, is_outline: bool = False
) -> Report:
    """The report on the first world, whose processes these are, with the news of the others."""
    report = build_report(run.job_id, processes, every_rank)
    for world in run.beside:
        if own := world.processes(workers=not is_outline):
            other = build_report(run.job_id, own, every_rank)
            other.role, report.role = world.origin.role, run.origin.role
            report.worlds.append(other)
    for other in report.worlds:
        if other.status == "failed" and report.status == "succeeded":
            if _fails_the_job(other, report):
                report.status = "failed"
            else:
                other.status = "cancelled"
        if other.status == "cancelled":  # That it was stopped in the end is no news.
            other.findings = [f for f in other.findings if f.severity != "error" or f.is_stall]
            other.headlines = [h for h in other.headlines if h.finding in other.findings]
        label = f"{other.role or 'another world'}, "
        report.headlines += [Headline(label + each.text) for each in other.headlines]
    if report.worlds:
        report.roles = role_times([each.loads for each in (report, *report.worlds)])
    return report

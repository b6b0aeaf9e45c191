"""What happened to a job, pieced together from all of its nodes' lifecycle events."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from rankscope._base import names
from rankscope._base.text import plural, seconds
from rankscope._diagnosis import goodput
from rankscope._diagnosis.finding import Finding
from rankscope._report import unwatched
from rankscope._report.attempts import AttemptSummary, NodeRecords, summarize
from rankscope._report.reading.measurements import FunctionTiming, LastValue, Measurements, sample
from rankscope._report.reading.processes import Process, Record, without_gc
from rankscope._report.reading.runs import Run
from rankscope._report.reading.steps import MeanStep

_MAX_HEADLINES = 12
# With more ranks than the first, timings and the user's values are read of the second.
_MAX_RANKS_IN_FULL, _RANKS_SAMPLED = 1_024, 256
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
    groups: list[dict[str, Any]]


@dataclass
class Straggler:
    rank: int
    lag_s: float
    attempt: int
    function: str | None
    summary: str
    recovered: bool


@dataclass
class Report:
    """Its fields are the keys of `report --json`. Times are seconds since 1970."""

    job_id: str | None
    status: str | None
    headlines: list[str] = field(default_factory=list)
    command: str = ""
    trace_id: str = ""
    started_at: float = 0.0
    duration_s: float = 0.0
    restart_loss_s: float = 0.0
    attempts: list[AttemptSummary] = field(default_factory=list)
    findings: list[dict[str, Any]] = field(default_factory=list)
    hangs: list[Hang] = field(default_factory=list)
    stragglers: list[Straggler] = field(default_factory=list)
    phases: list[MeanStep] = field(default_factory=list)
    time: goodput.Split | None = None
    functions: list[FunctionTiming] = field(default_factory=list)
    metrics: list[LastValue] = field(default_factory=list)
    dropped: dict[str, int] = field(default_factory=dict)
    incomplete: bool = False
    """Some process had records that it could not write."""
    sampled_ranks: list[int] | None = None
    """Set if only these ranks' functions, GPUs and own metrics were read, as there are so many."""


def _hangs(records: Sequence[Record]) -> list[Hang]:
    found: list[Hang] = []
    for record in records:
        facts = record.attributes
        if record.name == names.HANG:
            rank, groups = facts.get(names.CULPRIT_RANK), facts[names.HANG_GROUPS]
            idle = facts[names.HANG_IDLE]
            found.append(
                Hang(facts[names.ATTEMPT], record.time, idle, rank, record.body, False, groups)
            )
        elif record.name == names.HANG_END:
            for hang in found:
                hang.resumed |= hang.attempt == facts[names.ATTEMPT]
    return found


def _stragglers(findings: Sequence[Finding]) -> list[Straggler]:
    """Each rank's latest."""
    found = {}
    for each in sorted(findings, key=lambda finding: finding.noticed_at):
        if each.kind == "straggler":
            rank, facts = each.ranks[0], each.evidence
            recovered = each.has_passed or each.last_step is not None
            found[rank] = Straggler(
                rank, facts["lag_s"], each.attempt, facts["function"], each.summary, recovered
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
    if last and last.status == "succeeded" and "failed" in said:  # The command, after its ranks.
        return "failed"
    if last and last.status != "rescaled" and not said <= {"lost", "unknown"}:
        return last.status
    return next(status for status in ("failed", "lost", "unknown", "succeeded") if status in said)


def _headlines(
    report: Report, findings: Sequence[Finding], nodes: Sequence[NodeRecords]
) -> list[str]:
    lines = [
        f"attempt {attempt.attempt}: {attempt.summary}"
        for attempt in report.attempts
        if attempt.status not in ("succeeded", "rescaled") and attempt.summary != "running"
    ][-5:]
    lines += {attempt.hint for attempt in report.attempts if attempt.hint}
    current = [f for f in findings if not f.has_passed and f.severity != "info"]
    told = {attempt.attempt: attempt.summary for attempt in report.attempts}
    # Of what many attempts found alike, the last attempt's account is enough.
    others = {(f.kind, *f.ranks): f for f in current if f.summary not in told[f.attempt]}
    lines += [finding.headline for finding in list(others.values())[-_MAX_HEADLINES:]]
    waiting = [
        node
        for node in nodes
        if node.alive and node.records and node.records[-1].name == names.RENDEZVOUS_START
    ]
    if waiting:
        since = seconds(max(time.time() - waiting[0].records[-1].time, 0))
        hosts = ", ".join(sorted({node.host for node in waiting})[:8])
        lines.append(f"{plural(len(waiting), 'node')} waiting in rendezvous for {since}: {hosts}")
    errors = {
        node.end.attributes.get(names.EXCEPTION_MESSAGE): node.host for node in nodes if node.end
    }
    lines += [f"launcher on host {host}: {error}" for error, host in errors.items() if error][:3]
    lines += [_INCOMPLETE] if report.incomplete else []
    return list(dict.fromkeys(lines))


def _restart_loss(attempts: Sequence[AttemptSummary], first_step: dict[int, float]) -> float:
    """From the end of each attempt to the first step of the next, or else to its start."""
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
    return measured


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
    summaries = [summarize(number, nodes, now) for number in sorted(numbers)]
    findings = [finding for _, found in summaries for finding in found]
    report.sampled_ranks = None if every_rank else _sampled(processes, findings)
    measured = _measure(report, processes)
    if not records:
        report.status = "running" if any(process.alive for process in processes) else None
        found = unwatched.findings(processes)
        report.findings = [finding.shown() for finding in found]
        failing = {timing.rank for timing in report.functions if timing.failures}
        errors = [each.headline for each in found] or unwatched.failed_calls(processes, failing)
        report.headlines = [*errors, _UNWATCHED if errors else f"{_UNWATCHED}: no verdict"]
        report.headlines += [_INCOMPLETE] if report.incomplete else []
        report.started_at = min(process.first_write for process in processes)
        return report
    report.attempts = [summary for summary, _ in summaries]
    report.findings = [finding.shown() for finding in findings]
    report.hangs = _hangs(records)
    report.stragglers = _stragglers(findings)
    report.status = _status(nodes, report.attempts)
    report.headlines = _headlines(report, findings, nodes)
    report.restart_loss_s = _restart_loss(report.attempts, measured.first_step)
    report.started_at = records[0].time
    ended = now if report.status == "running" else max(node.last_heard for node in nodes)
    report.duration_s = max(ended - report.started_at, 0.0)
    times = [
        goodput.AttemptTime(
            summary.ended_at or ended,
            measured.steps.training(summary.attempt),
            goodput.stalls_in(found),
        )
        for summary, found in summaries
    ]
    for summary, spent in zip(report.attempts, times, strict=True):
        summary.training_at = spent.training.began_at
    report.time = goodput.split(report.started_at, ended, times)
    if start := next((record for record in records if record.name == names.JOB_START), None):
        report.command, report.trace_id = start.attributes[names.COMMAND], start.trace_id
    return report


def outline(run: Run) -> Report | None:
    """Build a quick report from the supervisors' records alone: the verdict and the findings."""
    processes = run.processes(workers=not run.is_watched)
    return build_report(run.job_id, processes) if processes else None

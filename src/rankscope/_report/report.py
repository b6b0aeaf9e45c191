"""What happened to a job, pieced together from all of its nodes' lifecycle events."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from rankscope._base import names
from rankscope._base.records import Attributes
from rankscope._base.text import plural, seconds
from rankscope._diagnosis.exits import Exit
from rankscope._diagnosis.verdict import Culprit, Evidence, LostNode, Verdict, decide, part_played
from rankscope._export.journal import reader
from rankscope._export.journal.layout import Category
from rankscope._report.measurements import Measurements, Timing, Value
from rankscope._report.sources import Process, Record


@dataclass
class WorkerSummary:
    rank: int
    host: str
    ending: str
    verdict: str
    summary: str
    exit_code: int | None
    ended_at: float
    memory_bytes: int | None
    traceback: str
    output: str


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
class AttemptSummary:
    attempt: int
    status: str
    culprit: Attributes | None
    summary: str
    hint: str | None
    started_at: float
    ended_at: float | None
    world_size: int
    nodes: int
    nodes_seen: int
    workers: list[WorkerSummary]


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
    hangs: list[Hang] = field(default_factory=list)
    stragglers: list[Straggler] = field(default_factory=list)
    functions: list[Timing] = field(default_factory=list)
    metrics: list[Value] = field(default_factory=list)
    dropped: dict[str, int] = field(default_factory=dict)


class _Node:
    def __init__(self, process: Process) -> None:
        self.alive = process.alive
        self.host: str = process.resource.get(names.HOST, "")
        self.records = process.lifecycle()
        self.by_attempt: dict[int | None, list[Record]] = {}
        for record in self.records:
            self.by_attempt.setdefault(record.attributes.get(names.ATTEMPT), []).append(record)
        self.end = next(iter(self.named(names.JOB_END)), None)
        lanes = (Category.INTERIM, Category.METRICS)
        frames = [
            f for category in lanes for _, f in reader.last_snapshot(process.segments(category))
        ]
        self.last_heard = max(
            [
                process.last_write,
                *(f.time_ns / 1e9 for f in frames),
                *(r.time for r in self.records),
            ]
        )

    def named(self, name: str, attempt: int | None = None) -> list[Record]:
        return [record for record in self.by_attempt.get(attempt, ()) if record.name == name]

    def was_cleared_away(self, end: Record) -> bool:
        """Whether it was told to stop only after all of its workers had died for want of a peer."""
        exits = self.named(names.WORKER_EXIT, end.attributes[names.ATTEMPT])
        endings = {record.attributes[names.ENDING] for record in exits}
        cancelled = end.attributes[names.STATUS] == "cancelled"
        return cancelled and bool(endings) and endings <= {"lost_peer", "timed_out"}


def _hangs(records: Sequence[Record]) -> list[tuple[Hang, Culprit | None]]:
    found: list[tuple[Hang, Culprit | None]] = []
    for record in records:
        facts = record.attributes
        if record.name == names.HANG:
            rank, groups = facts.get(names.CULPRIT_RANK), facts[names.HANG_GROUPS]
            idle = facts[names.HANG_IDLE]
            hang = Hang(facts[names.ATTEMPT], record.time, idle, rank, record.body, False, groups)
            found.append((hang, Culprit.from_attributes(facts)))
        elif record.name == names.HANG_END and found:
            found[-1][0].resumed = True
    return found


def _stragglers(records: Sequence[Record]) -> list[Straggler]:
    found: dict[int, Straggler] = {}
    for record in records:
        facts = record.attributes
        if record.name == names.STRAGGLER:
            rank, lag, function = facts[names.RANK], facts[names.LAG], facts.get(names.FUNCTION)
            found[rank] = Straggler(rank, lag, facts[names.ATTEMPT], function, record.body, False)
        elif record.name == names.STRAGGLER_END and facts[names.RANK] in found:
            found[facts[names.RANK]].recovered = True
    return sorted(found.values(), key=lambda straggler: (straggler.recovered, -straggler.lag_s))


def _worker(record: Record, verdict: Verdict) -> WorkerSummary:
    facts, ending = record.attributes, Exit.from_attributes(record.attributes)
    return WorkerSummary(
        ending.rank,
        ending.host,
        ending.ending,
        part_played(ending, verdict),
        ending.act,
        ending.code,
        record.time,
        facts.get(names.MEMORY),
        facts.get(names.STACKTRACE, ""),
        facts.get(names.OUTPUT, ""),
    )


def _attempt(number: int, nodes: Sequence[_Node], hang: Verdict | None) -> AttemptSummary:
    """Each node gave its verdict on what it could see then. Here we see what all of them saw."""
    starts = {
        node: found[0] for node in nodes if (found := node.named(names.ATTEMPT_START, number))
    }
    ends = {node: found[0] for node in starts if (found := node.named(names.ATTEMPT_END, number))}
    exit_records = [record for node in starts for record in node.named(names.WORKER_EXIT, number)]
    exits = [Exit.from_attributes(record.attributes) for record in exit_records]
    unfinished = [node for node in starts if node not in ends]
    lost = [
        LostNode(start.attributes[names.NODE_RANK], node.host, start.attributes[names.RANKS])
        for node, start in starts.items()
        if node in unfinished and not node.alive and not node.named(names.WORKER_EXIT, number)
    ]
    if any(end.attributes[names.STATUS] == "failed" for end in ends.values()):
        ends = {node: end for node, end in ends.items() if not node.was_cleared_away(end)}
    said = frozenset(end.attributes[names.STATUS] for end in ends.values()) - {"succeeded"}
    reasons = said | {end.attributes.get(names.STOP_REASON, "") for end in ends.values()} - {""}
    verdict = decide(Evidence(number, exits, reasons, hang, lost))
    shape = next(iter(starts.values())).attributes
    running = any(node.alive for node in unfinished) and not (said or lost)
    if running:
        verdict = Verdict("running", hang.summary if hang else "running")
    elif len(exits) < shape[names.WORLD_SIZE] and not lost:
        verdict = max([verdict, *map(_verdict_of, ends.values())], key=_informativeness)
    times = [end.time for end in ends.values()] or [node.last_heard for node in starts]
    return AttemptSummary(
        number,
        verdict.status,
        verdict.culprit._asdict() if verdict.culprit else None,
        verdict.summary,
        verdict.hint,
        min(start.time for start in starts.values()),
        None if running else max(times),
        shape[names.WORLD_SIZE],
        shape[names.NODES],
        len(starts),
        sorted((_worker(record, verdict) for record in exit_records), key=lambda w: w.rank),
    )


def _verdict_of(end: Record) -> Verdict:
    summary = end.body.partition(": ")[2]
    return Verdict(end.attributes[names.STATUS], summary, Culprit.from_attributes(end.attributes))


def _informativeness(verdict: Verdict) -> tuple[bool, bool, bool]:
    culprit = verdict.culprit
    settled = verdict.status == "cancelled" or culprit is not None
    return settled, bool(culprit and culprit.certain), verdict.status == "failed"


def _status(nodes: Sequence[_Node], attempts: Sequence[AttemptSummary]) -> str:
    if any(node.alive and node.end is None for node in nodes):
        return "running"
    last = attempts[-1] if attempts else None
    present = [n for n in nodes if last is None or n.named(names.ATTEMPT_START, last.attempt)]
    said = {node.end.attributes[names.STATUS] if node.end else "lost" for node in present}
    if "cancelled" in said and not (last and last.status == "failed" and "failed" in said):
        return "cancelled"
    if last and last.status != "rescaled" and said != {"lost"}:
        return last.status
    return next(status for status in ("failed", "lost", "succeeded") if status in said)


def _headlines(report: Report, nodes: Sequence[_Node]) -> list[str]:
    lines = [
        f"attempt {attempt.attempt}: {attempt.summary}"
        for attempt in report.attempts
        if attempt.status not in ("succeeded", "rescaled") and attempt.summary != "running"
    ][-5:]
    lines += {attempt.hint for attempt in report.attempts if attempt.hint}
    lines += [f"straggler: {each.summary}" for each in report.stragglers[:3] if not each.recovered]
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
    return list(dict.fromkeys(lines))


def _restart_loss(attempts: Sequence[AttemptSummary], first_step: dict[int, float]) -> float:
    """From the end of each attempt to the first step of the next, or else to its start."""
    return sum(
        max(first_step.get(after.attempt, after.started_at) - before.ended_at, 0.0)
        for before, after in pairwise(attempts)
        if before.ended_at
    )


def build_report(job_id: str | None, processes: Sequence[Process]) -> Report:
    measured = Measurements()
    for process in processes:
        measured.add(process)
    report = Report(job_id, None, functions=measured.timings(), metrics=measured.values())
    report.dropped = measured.dropped
    nodes = [_Node(process) for process in processes if process.is_agent]
    records = sorted((r for node in nodes for r in node.records), key=lambda record: record.time)
    if not records:
        report.status = "running" if any(process.alive for process in processes) else None
        report.headlines = ["these processes were not started by `rankscope run`: no verdict"]
        report.started_at = min(process.last_write for process in processes)
        return report
    hangs = _hangs(records)
    # A node that was cut off reports the same hang, and knows less. The last of the rest wins.
    open_hangs = sorted((pair for pair in hangs if not pair[0].resumed), key=lambda p: bool(p[1]))
    unresolved = {hang.attempt: Verdict("failed", hang.summary, c) for hang, c in open_hangs}
    numbers = {r.attributes[names.ATTEMPT] for r in records if r.name == names.ATTEMPT_START}
    report.attempts = [_attempt(n, nodes, unresolved.get(n)) for n in sorted(numbers)]
    report.hangs = [hang for hang, _ in hangs]
    report.stragglers = _stragglers(records)
    report.status = _status(nodes, report.attempts)
    report.headlines = _headlines(report, nodes)
    report.restart_loss_s = _restart_loss(report.attempts, measured.first_step)
    report.started_at = records[0].time
    ended = time.time() if report.status == "running" else max(node.last_heard for node in nodes)
    report.duration_s = max(ended - report.started_at, 0.0)
    if start := next((record for record in records if record.name == names.JOB_START), None):
        report.command, report.trace_id = start.attributes[names.COMMAND], start.trace_id
    return report

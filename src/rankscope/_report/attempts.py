"""Each attempt's verdict and findings, worked out again from what all of its nodes recorded."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from rankscope._base import names
from rankscope._base.records import Attributes
from rankscope._diagnosis.evidence import Evidence, LostNode, Rank
from rankscope._diagnosis.exits import Exit
from rankscope._diagnosis.finding import Finding, lifted
from rankscope._diagnosis.verdict import (
    Culprit,
    Verdict,
    as_of,
    decide,
    is_cause,
    part_played,
    precedence,
)
from rankscope._diagnosis.wait_graph import WaitGraph
from rankscope._report.reading.processes import Process, Record

# A node that was still there after the attempt had failed was cleared away, and not lost.
_CLEARED_AFTER_S = 0.2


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
    trouble_at: float
    """When it failed or was stopped, by its own host's clock."""
    waited_s: float | None
    """How long it had then been waiting for other ranks. None if that is not known."""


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
    training_at: float | None = None
    """When its first step began."""


class NodeRecords:
    """One launcher's lifecycle events."""

    def __init__(self, process: Process) -> None:
        self.alive, self.incomplete = process.alive, process.incomplete
        self.host = process.resource.host
        self.records = process.lifecycle()
        self.by_attempt: dict[int | None, list[Record]] = {}
        for record in self.records:
            self.by_attempt.setdefault(record.attributes.get(names.ATTEMPT), []).append(record)
        self.end = next(iter(self.named(names.JOB_END)), None)
        times = [frame.time_ns / 1e9 for frame in process.last_snapshot()]
        self.last_heard = max([0.0, *times, *(record.time for record in self.records)])

    def named(self, name: str, attempt: int | None = None) -> list[Record]:
        return [record for record in self.by_attempt.get(attempt, ()) if record.name == name]

    def was_cleared_away(self, end: Record) -> bool:
        """Whether it was told to stop only after all of its workers had died for want of a peer."""
        exits = self.named(names.WORKER_EXIT, end.attributes[names.ATTEMPT])
        endings = {record.attributes[names.ENDING] for record in exits}
        cancelled = "cancelled" in map(end.attributes.get, (names.STATUS, names.STOP_REASON))
        return cancelled and bool(endings) and endings <= {"lost_peer", "timed_out"}

    def ranks(self, attempt: int, seen: dict[str, Any]) -> list[Rank]:
        """Each rank's last evidence. An older journal has only how it ended."""
        exits = [Exit.from_attributes(r.attributes) for r in self.named(names.WORKER_EXIT, attempt)]
        found = {each.rank: Rank(each.rank, each.host, "exited", exit=each) for each in exits}
        for record in self.named(names.EVIDENCE, attempt):
            rank = Rank.from_json(json.loads(record.attributes[names.EVIDENCE_JSON]))
            _share(rank.parts, seen)
            found[rank.rank] = rank
        return list(found.values())

    def findings(self, attempt: int) -> tuple[list[Finding], list[Finding]]:
        """What it found while the attempt ran, and what it found at the end."""
        records = self.by_attempt.get(attempt, ())
        is_older = not any(record.name == names.FINDING for record in records)
        during: list[Finding] = []
        at_end: list[Finding] = []
        for record in records:
            finding, has_ended = _older_finding(record) if is_older else _finding(record)
            if finding is None:
                continue
            if record.attributes.get(names.FINDING_FINAL):
                at_end += [] if has_ended else [finding]
                continue
            same = (f for f in during if f.identity == finding.identity and not f.has_passed)
            if known := next(same, None):
                during.remove(known)
            if not has_ended:
                during.append(finding)
            elif known:
                during.append(known.passed(finding.ended_at or record.time))
        return during, at_end


def _share(parts: dict[str, Any], seen: dict[str, Any]) -> None:
    """Neighbouring ranks mostly record the same collectives and stacks. One copy will do."""
    groups = (parts.get("collectives") or {}).get("groups") or {}
    places = [(group["label"], group, "recent") for group in groups.values()]
    for name, holder, key in [*places, ("", parts.get("stack") or {}, "frames")]:
        if key in holder:
            seen[name] = holder[key] = seen[name] if seen.get(name) == holder[key] else holder[key]


def _finding(record: Record) -> tuple[Finding | None, bool]:
    if record.name not in (names.FINDING, names.FINDING_END):
        return None, False
    return Finding.from_attributes(record.attributes), record.name == names.FINDING_END


def _older_finding(record: Record) -> tuple[Finding | None, bool]:
    """From the events that hangs and stragglers had before there were findings."""
    facts, has_ended = record.attributes, record.name in (names.HANG_END, names.STRAGGLER_END)
    if record.name in (names.HANG, names.HANG_END):
        culprit = Culprit.from_attributes(facts)
        shown = {"idle_s": facts[names.HANG_IDLE], "stacks": facts.get(names.HANG_GROUPS, [])}
        shown |= {"cause": culprit.cause, "detail": culprit.detail} if culprit else {}
        ranks, certain = facts.get(names.HANG_SUSPECTS, []), bool(culprit and culprit.certain)
        advice = "Read the stack of the rank that the others wait for."
        found = Finding("hang", "error", record.body, advice, "unknown", ranks, certain, shown)
    elif record.name in (names.STRAGGLER, names.STRAGGLER_END):
        rank, advice = facts[names.RANK], "Compare its data and its host's load with the others'."
        shown = {"lag_s": facts.get(names.LAG), "function": facts.get(names.FUNCTION)}
        found = Finding(
            "straggler", "warning", record.body, advice, "unknown", [rank], False, shown, str(rank)
        )
    else:
        return None, False
    return replace(
        found,
        detector=found.kind,
        attempt=facts[names.ATTEMPT],
        hosts=[facts[names.CULPRIT_HOST]] if names.CULPRIT_HOST in facts else [],
        **lifted(record.time, shown),
    ), has_ended


def _still_open(findings: Sequence[Finding]) -> list[Finding]:
    """A node that was cut off reports the same stall, and knows less. The best account stays."""
    found = sorted(
        (f for f in findings if not f.has_passed),
        key=lambda f: (bool(f.ranks), f.certain, f.noticed_at),
    )
    return list({("cause", "") if is_cause(f) else f.identity: f for f in found}.values())


def _worker(record: Record, ended: Exit, verdict: Verdict, waited_s: float | None) -> WorkerSummary:
    facts = record.attributes
    return WorkerSummary(
        ended.rank,
        ended.host,
        ended.ending,
        part_played(ended, verdict),
        ended.act,
        ended.code,
        record.time,
        facts.get(names.MEMORY),
        facts.get(names.STACKTRACE, ""),
        facts.get(names.OUTPUT, ""),
        ended.time,
        waited_s,
    )


def _waited(evidence: Evidence) -> dict[int, float]:
    waits = evidence.derive(WaitGraph).waits
    return {r.rank: r.idle_s if r.rank in waits else 0.0 for r in evidence.ranks if r.parts}


def _verdict_of(end: Record, findings: Sequence[Finding]) -> Verdict:
    status, summary = end.attributes[names.STATUS], end.body.partition(": ")[2]
    return Verdict(status, summary, Culprit.from_attributes(end.attributes), None, findings)


def _informativeness(verdict: Verdict) -> tuple[bool, bool, bool]:
    culprit = verdict.culprit
    settled = verdict.status == "cancelled" or culprit is not None
    return settled, bool(culprit and culprit.certain), verdict.status == "failed"


def summarize(
    number: int, nodes: Sequence[NodeRecords], now: float
) -> tuple[AttemptSummary, list[Finding]]:
    """Each node gave its verdict on what it could see then. Here we see what all of them saw."""
    starts = {n: found[0] for n in nodes if (found := n.named(names.ATTEMPT_START, number))}
    ends = {n: found[0] for n in starts if (found := n.named(names.ATTEMPT_END, number))}
    seen: dict[str, Any] = {}
    ranks = {node: node.ranks(number, seen) for node in starts}
    recorded = {node: node.findings(number) for node in starts}
    during = [finding for found, _ in recorded.values() for finding in found]
    unfinished = [node for node in starts if node not in ends]
    vanished = [node for node in unfinished if not node.alive and not ranks[node]]
    failures = (r.time for r in ends.values() if r.attributes[names.STATUS] == "failed")
    first_failure = min(failures, default=math.inf)
    lost = [
        LostNode(
            starts[node].attributes[names.NODE_RANK],
            node.host,
            starts[node].attributes[names.RANKS],
        )
        for node in vanished
        if not node.incomplete and node.last_heard < first_failure + _CLEARED_AFTER_S
    ]
    if any(end.attributes[names.STATUS] == "failed" for end in ends.values()):
        ends = {node: end for node, end in ends.items() if not node.was_cleared_away(end)}
    said = frozenset(end.attributes[names.STATUS] for end in ends.values()) - {"succeeded"}
    reasons = said | {end.attributes.get(names.STOP_REASON, "") for end in ends.values()} - {""}
    size = next(iter(starts.values())).attributes
    running = any(node.alive for node in unfinished) and not (said or lost)
    ended_at = max([end.time for end in ends.values()] or [node.last_heard for node in starts])
    heard = [rank for found in ranks.values() for rank in found]
    silent = [Rank(rank, node.host, "silent") for node in lost for rank in node.ranks]
    # A cost is tallied while the job runs, so its last figures are those recorded at the end.
    at_end = [finding for _, found in recorded.values() for finding in found]
    last_words = {f.identity: f for f in at_end if f.cost_s and not f.is_stall}
    open_findings = [last_words.get(each.identity, each) for each in _still_open(during)]
    evidence = Evidence(heard + silent, size[names.WORLD_SIZE], number, ended_at, final=True)
    evidence = replace(evidence, stop_reasons=reasons, lost=lost, open_findings=open_findings)
    verdict = decide(evidence)
    if running:
        stall = next((finding for finding in open_findings if finding.is_stall), None)
        verdict = Verdict("running", stall.summary if stall else "running", findings=open_findings)
    elif len(heard) < size[names.WORLD_SIZE] and not lost:
        told = [
            _verdict_of(end, _still_open([*open_findings, *recorded[node][1]]))
            for node, end in ends.items()
        ]
        verdict = max([verdict, *told], key=_informativeness)
        if vanished and verdict.status == "succeeded":
            verdict = Verdict("unknown", "its end could not be written", findings=open_findings)
    standing = as_of(now if running else ended_at, verdict.findings)
    current = {finding.identity for finding in standing}
    passed = [f for f in during if f.has_passed]
    passed += [f.passed(ended_at) for f in open_findings if f.identity not in current]
    exits = {rank.rank: rank.exit for rank in heard}
    waited = _waited(evidence) if any("waits" in f.evidence for f in verdict.findings) else {}
    workers = [
        _worker(record, ended, verdict, waited.get(ended.rank))
        for node in starts
        for record in node.named(names.WORKER_EXIT, number)
        if (ended := exits.get(record.attributes[names.RANK]))
    ]
    summary = AttemptSummary(
        number,
        verdict.status,
        verdict.culprit._asdict() if verdict.culprit else None,
        verdict.summary,
        verdict.hint,
        min(start.time for start in starts.values()),
        None if running else ended_at,
        size[names.WORLD_SIZE],
        size[names.NODES],
        len(starts),
        sorted(workers, key=lambda worker: worker.rank),
    )
    return summary, sorted([*standing, *passed], key=precedence)

"""Each attempt's verdict and findings, worked out again from what all of its nodes recorded."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rankscope._base import names
from rankscope._diagnosis import exits
from rankscope._diagnosis.verdict import as_of, blame_of, cause_in, decide, is_cause, precedence
from rankscope._diagnosis.wait_graph import WaitGraph
from rankscope._model import codec, events
from rankscope._model.evidence import Evidence, Exit, LostNode, Rank
from rankscope._model.finding import Finding, Waits
from rankscope._model.parts.collectives import Collective
from rankscope._model.parts.gpu import Gpu
from rankscope._model.parts.stack import Stack
from rankscope._model.verdict import Culprit, Verdict
from rankscope._report import older
from rankscope._report.reading.launches import Origin
from rankscope._report.reading.processes import Process, Record

# A node that still wrote this long after the attempt failed was killed by the scheduler, not lost.
_OUTLIVED_S = 0.2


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
    culprit: Culprit | None
    summary: str
    hint: str | None
    started_at: float
    ended_at: float | None
    world_size: int
    nodes: int
    nodes_seen: int
    workers: list[WorkerSummary]
    verdict: Verdict
    """It is left out of the JSON, which has its fields above."""
    training_at: float | None = None
    """When its first step began."""
    first_step: int | None = None
    last_step: int | None = None
    """The training's own numbers, of the first and the last step that it finished."""
    steps_from: str = ""
    """What told those numbers. `attempt` if nothing did, so that they count from this attempt."""
    trials: int = 0
    checkpoints: int = 0
    gpus: int = 0
    is_from_logs: bool = False
    """`explain` wrote it. Its times are then only the latest that a line stated."""

    @property
    def steps_text(self) -> str:
        if self.first_step is None:
            return ""
        if self.trials > 1:
            return f"{self.trials:,} trials"
        known = " of this attempt" if self.steps_from == "attempt" else ""
        return f"{self.first_step:,}-{self.last_step:,}{known}"

    @property
    def has_news(self) -> bool:
        """Whether `summary` says more than that the attempt runs, or went well."""
        is_plain = self.status == "running" and self.verdict.cause is None
        return self.status != "succeeded" and not is_plain


class _Recorded(NamedTuple):
    """The findings that one node recorded: while the attempt ran, and with its verdict."""

    during: list[Finding]
    at_end: list[Finding]


class _Shared:
    """Neighbouring ranks mostly have equal collectives and stacks. Sharing them saves memory."""

    def __init__(self) -> None:
        self._frames: list[str] = []
        self._recent: dict[str, list[Collective]] = {}

    def share(self, rank: Rank) -> None:
        if stack := rank.part(Stack):
            stack.frames = self._frames = (
                self._frames if stack.frames == self._frames else stack.frames
            )
        for group in rank.collectives.groups.values():
            if self._recent.get(group.label) != group.recent:
                self._recent[group.label] = group.recent
            group.recent = self._recent[group.label]


class NodeRecords:
    """One launcher's lifecycle events."""

    def __init__(self, process: Process) -> None:
        self.alive, self.incomplete = process.alive, process.incomplete
        self.host, self.job_id = process.resource.host, process.resource.job_id
        self.origin = Origin.of(process.resource.attributes)
        self.records = older.lift(process.lifecycle())
        self.by_attempt: dict[int | None, list[Record]] = {}
        for record in self.records:
            self.by_attempt.setdefault(record.attributes.get(names.ATTEMPT), []).append(record)
        self.end = next(iter(self.named(names.JOB_END)), None)
        times = [frame.time_ns / 1e9 for frame in process.last_snapshot()]
        self.last_heard = max([0.0, *times, *(record.time for record in self.records)])

    def named(self, name: str, attempt: int | None = None) -> list[Record]:
        return [record for record in self.by_attempt.get(attempt, ()) if record.name == name]

    def was_stopped_after_failure(self, end: Record) -> bool:
        """Whether it was told to stop only after all of its workers had died for want of a peer."""
        records = self.named(names.WORKER_EXIT, end.attributes[names.ATTEMPT])
        endings = {record.attributes[names.ENDING] for record in records}
        cancelled = "cancelled" in map(end.attributes.get, (names.STATUS, names.STOP_REASON))
        return cancelled and bool(endings) and endings <= {"lost_peer", "timed_out"}

    def ranks(self, attempt: int, seen: _Shared) -> list[Rank]:
        """Each rank's last evidence, or failing that how it ended."""
        ended = [events.to_exit(r.attributes) for r in self.named(names.WORKER_EXIT, attempt)]
        found = {each.rank: Rank(each.rank, each.host, "exited", exit=each) for each in ended}
        for record in self.named(names.EVIDENCE, attempt):
            rank = codec.from_json(Rank, record.attributes[names.EVIDENCE_JSON])
            seen.share(rank)
            found[rank.rank] = rank
        return list(found.values())

    def findings(self, attempt: int) -> _Recorded:
        during: list[Finding] = []
        at_end: list[Finding] = []
        for record in self.by_attempt.get(attempt, ()):
            if record.name not in (names.FINDING, names.FINDING_END):
                continue
            finding, has_ended = events.to_finding(record.attributes), record.name != names.FINDING
            if record.attributes.get(names.FINDING_FINAL):
                at_end += [] if has_ended else [finding]
                continue
            same = (f for f in during if f.identity == finding.identity and not f.has_passed)
            if known := next(same, None):
                during.remove(known)
            if not has_ended:
                during.append(finding)
            elif known:
                during.append(known.passed(finding.ended_at or record.time, finding.was_replaced))
        return _Recorded(during, at_end)


def _still_open(findings: Sequence[Finding]) -> list[Finding]:
    """Several nodes may report one stall, if some were cut off. Keep the best informed."""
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
        blame_of(ended, verdict),
        exits.describe(ended),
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


def _verdict_of(end: Record, findings: list[Finding]) -> Verdict:
    facts, culprit = end.attributes, events.to_culprit(end.attributes)
    return Verdict(
        facts[names.STATUS], facts[names.SUMMARY], culprit, None, findings, cause_in(findings)
    )


def _informativeness(verdict: Verdict) -> tuple[bool, ...]:
    culprit = verdict.culprit
    settled = verdict.status == "cancelled" or culprit is not None
    is_certain = bool(culprit and culprit.certain)
    return settled, is_certain, verdict.status == "failed", verdict.cause is not None


def summarize(
    number: int, nodes: Sequence[NodeRecords], now: float
) -> tuple[AttemptSummary, list[Finding]]:
    """Judge an attempt again, from all nodes' records. Each node may have seen only a part."""
    starts = {n: found[0] for n in nodes if (found := n.named(names.ATTEMPT_START, number))}
    ends = {n: found[0] for n in starts if (found := n.named(names.ATTEMPT_END, number))}
    seen = _Shared()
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
        if not node.incomplete and node.last_heard < first_failure + _OUTLIVED_S
    ]
    if any(end.attributes[names.STATUS] == "failed" for end in ends.values()):
        ends = {node: end for node, end in ends.items() if not node.was_stopped_after_failure(end)}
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
    evidence = Evidence(
        heard + silent,
        size[names.WORLD_SIZE],
        number,
        ended_at,
        final=True,
        stop_reasons=reasons,
        lost=lost,
        open_findings=open_findings,
        is_requeued=any(node.origin.requeues for node in starts),
    )
    verdict = decide(evidence)
    if explained := [end for end in ends.values() if end.attributes.get(names.IS_FROM_LOGS)]:
        verdict = _verdict_of(explained[0], at_end)  # The logs that it rests on are not here.
    elif running:
        stall = next((finding for finding in open_findings if finding.is_stall), None)
        verdict = Verdict(
            "running", stall.summary if stall else "running", findings=open_findings, cause=stall
        )
    elif len(heard) < size[names.WORLD_SIZE] and not lost:
        told = [
            _verdict_of(end, _still_open([*open_findings, *recorded[node].at_end]))
            for node, end in ends.items()
        ]
        verdict = max([verdict, *told], key=_informativeness)
        if vanished and verdict.status == "succeeded":
            verdict = Verdict("unknown", "its end could not be written", findings=open_findings)
    standing = as_of(now if running else ended_at, verdict.findings)
    current = {finding.identity for finding in standing}
    passed = [f for f in during if f.has_passed]
    is_over = verdict.status == "succeeded"
    passed += [
        f.passed(ended_at, was_replaced=not is_over)
        for f in open_findings
        if f.identity not in current
    ]
    ends_by_rank = {rank.rank: rank.exit for rank in heard}
    waited = _waited(evidence) if any(f.details_as(Waits) for f in verdict.findings) else {}
    workers = [
        _worker(record, ended, verdict, waited.get(ended.rank))
        for node in starts
        for record in node.named(names.WORKER_EXIT, number)
        if (ended := ends_by_rank.get(record.attributes[names.RANK]))
    ]
    summary = AttemptSummary(
        number,
        verdict.status,
        verdict.culprit,
        verdict.summary,
        verdict.hint,
        min(start.time for start in starts.values()),
        None if running else ended_at,
        size[names.WORLD_SIZE],
        size[names.NODES],
        len(starts),
        sorted(workers, key=lambda worker: worker.rank),
        verdict,
        gpus=len({gpu.uuid for _, gpu in evidence.having(Gpu)}),
        is_from_logs=bool(explained),
    )
    return summary, sorted([*standing, *passed], key=precedence)

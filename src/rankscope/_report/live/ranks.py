"""What is known of each rank now, and which are the worst."""

import math
from dataclasses import dataclass, field
from enum import IntEnum

from rankscope._base import names
from rankscope._export.journal import layout
from rankscope._report.live.job import LiveJob, Node
from rankscope._report.totals import STEP, Recent

_SILENT_S = 3
# A step is overdue after this long, and this many times the usual.
_OVERDUE_S, _OVERDUE_STEPS = 5.0, 3.0
# A smaller lag, as a share of the step, is noise, and would only shuffle the rows.
_LATE_SHARE = 0.05
_CLOCKS = (
    (names.PHASE_DEVICE_DURATION, names.WAITING_DEVICE_DURATION),
    (names.PHASE_DURATION, names.WAITING_DURATION),
)


class Trouble(IntEnum):
    BLAMED = 0
    UNHEARD = 1
    WARNED = 2
    VICTIM = 3
    NONE = 4


@dataclass
class Row:
    rank: int
    host: str
    state: str
    trouble: Trouble = Trouble.NONE
    steps: int | None = None
    step_s: float | None = None
    idle_s: float | None = None
    """Since its last step, if the next is overdue."""
    shares: dict[str, float] = field(default_factory=dict)
    """Of a step: each phase, and `waiting`."""
    lag_s: float | None = None
    loss: float | None = None
    memory: float | None = None
    gpu: float | None = None
    gpu_memory: float | None = None

    @property
    def has_bad_loss(self) -> bool:
        return self.loss is not None and not math.isfinite(self.loss)


def _named(job: LiveJob) -> dict[int, tuple[str, Trouble]]:
    """What the findings, and the ends of the workers, say of each rank."""
    if job.report is None:
        return {}
    found = {
        worker.rank: (
            worker.ending.replace("_", " "),
            Trouble.NONE if worker.ending == "finished" else Trouble.VICTIM,
        )
        for attempt in job.report.attempts[-1:]
        for worker in attempt.workers
    }
    for finding in reversed(job.report.findings):  # The root cause has the last word.
        if finding.attempt == job.attempt and finding.severity != "info":
            is_error = finding.severity == "error"
            state = finding.kind.replace("_", " ") + "?" * (is_error and not finding.certain)
            trouble = Trouble.BLAMED if is_error else Trouble.WARNED
            found |= dict.fromkeys(finding.ranks, (state, trouble))
    return found


def _from_supervisor(rank: int, node: Node, is_hung: bool) -> Row:
    row = Row(rank, node.host, "stalled" if is_hung else "running")
    if not node.alive:
        row.state, row.trouble = "lost", Trouble.UNHEARD
    elif node.gauge(names.WORKER_UP, rank) == 0:
        row.state, row.trouble = "exited", Trouble.UNHEARD
    elif (node.gauge(names.WORKER_SILENCE, rank) or 0) >= _SILENT_S:
        row.state, row.trouble = "silent", Trouble.UNHEARD
    row.lag_s = node.gauge(names.COLLECTIVE_LAG, rank)
    row.memory = node.gauge(names.WORKER_MEMORY, rank)
    row.gpu = node.gauge(names.GPU_UTILIZATION, rank)
    row.gpu_memory = node.gauge(names.GPU_MEMORY, rank)
    return row


def _add_totals(row: Row, totals: Recent, heard_at: float | None) -> None:
    now = totals.now
    since = totals.before if now.mean(STEP, totals.before) else None
    row.steps, row.step_s, row.loss = now.steps or None, now.mean(STEP, since), now.loss
    row.memory = row.memory or now.values.get((names.MEMORY, None))
    for phases, waiting in _CLOCKS:
        means = {phase: now.mean((phases, phase), since) or 0.0 for phase in names.PHASES}
        if whole := sum(means.values()):
            means["waiting"] = now.mean((waiting, None), since) or 0.0
            row.shares = {phase: mean / whole for phase, mean in means.items()}
            break
    if heard_at and now.first_step_at:
        # Each step is timed from the end of the one before, so their sum leads to the last.
        timed, stepped_s = now.timings.get(STEP, (0, 0.0))
        stepped_s += max(now.steps - 1 - timed, 0) * (now.mean(STEP) or 0)  # Before `configure`.
        idle = max(heard_at, now.time) - now.first_step_at - stepped_s
        if idle > max(_OVERDUE_S, _OVERDUE_STEPS * (row.step_s or 0)):
            row.idle_s = idle


def rows(job: LiveJob) -> list[Row]:
    """The worst first."""
    named, is_running, is_hung, found = _named(job), job.is_running, job.is_hung, []
    for rank in job.ranks:
        node, worker = job.nodes.get(rank), job.worker(rank)
        if node:
            row = _from_supervisor(rank, node, is_hung)
        else:
            assert worker
            is_alive = layout.writer_alive(worker.path, worker.writer)
            row = Row(rank, worker.host, "running" if is_alive else "ended")
        if worker:
            silence = (node and node.gauge(names.WORKER_SILENCE, rank)) or 0
            heard_at = worker.totals.now.time + silence
            _add_totals(
                row, worker.totals, heard_at if is_running and row.state != "exited" else None
            )
        row.state, row.trouble = named.get(rank, (row.state, row.trouble))
        found.append(row)
    step_s = next((row.step_s for row in found if row.step_s), math.inf)

    def badness(row: Row) -> tuple[int, bool, float, float]:
        stopped_at = (row.steps or 0) if row.idle_s else math.inf
        lag = row.lag_s if row.lag_s and row.lag_s >= _LATE_SHARE * step_s else 0.0
        return row.trouble, not row.has_bad_loss, stopped_at, -lag

    return sorted(found, key=badness)

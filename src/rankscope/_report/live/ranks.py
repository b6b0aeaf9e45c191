"""The rows of `rankscope top`: what is known of each rank now, the worst first."""

import math
from dataclasses import dataclass, field
from enum import IntEnum

from rankscope._base import names
from rankscope._report.live.job import LiveJob, LiveNode, LiveWorker
from rankscope._report.reading.moments import STEP, CallTime, MetricKey, RecentMoments

_SILENT_S = 3
# A step is overdue once it has taken both this long and this many times its usual time.
_OVERDUE_S, _OVERDUE_STEPS = 5.0, 3.0
# A smaller lag, as a share of the step, is noise, and would only shuffle the rows.
_LATE_SHARE = 0.05
# The series of each phase, and of waiting: on the device's clock, and else on the host's.
_CLOCKS = [
    ({phase: MetricKey(phases, phase) for phase in names.PHASES}, MetricKey(waiting))
    for phases, waiting in (
        (names.PHASE_DEVICE_DURATION, names.WAITING_DEVICE_DURATION),
        (names.PHASE_DURATION, names.WAITING_DURATION),
    )
]


class Trouble(IntEnum):
    """Rows are sorted in this order."""

    BLAMED = 0
    UNHEARD = 1
    WARNED = 2
    VICTIM = 3
    NONE = 4


@dataclass
class TopRow:
    rank: int
    node: LiveNode | None
    worker: LiveWorker | None
    host: str
    state: str
    trouble: Trouble = Trouble.NONE
    steps: int | None = None
    step_s: float | None = None
    idle_s: float | None = None
    """The time since its last step, if the next one is overdue."""
    shares: dict[str, float] = field(default_factory=dict)
    """The share of a step that each phase takes, and that `waiting` takes."""
    lag_s: float = 0.0
    loss: float | None = None

    def gauge(self, name: str) -> float | None:
        """Return a gauge that the supervisor keeps for this rank."""
        return self.node.gauge(name, self.rank) if self.node else None

    def own(self, name: str) -> float | None:
        """Return a gauge or a counter that the rank's own process keeps."""
        return self.worker.moments.now.value(name) if self.worker else None

    def rate(self, name: str) -> float | None:
        """Return how fast a counter of samples or tokens rises while the rank trains."""
        if not (self.worker and (total := self.own(name))):
            return None
        before, trained_s = self.worker.moments.before, self.own(names.TRAINING_TIME) or 0.0
        if (lately_s := trained_s - (before.value(names.TRAINING_TIME) or 0.0)) > 0:
            return (total - (before.value(name) or 0.0)) / lately_s
        return total / trained_s if trained_s else None

    @property
    def has_bad_loss(self) -> bool:
        return self.loss is not None and not math.isfinite(self.loss)


def _states_in_report(job: LiveJob) -> dict[int, tuple[str, Trouble]]:
    """Return the state of each rank that has ended, or that a finding names."""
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
    for finding in reversed(job.report.findings):  # The root cause, listed first, wins.
        if finding.attempt == job.attempt and finding.severity != "info":
            is_error = finding.severity == "error"
            state = finding.kind.replace("_", " ") + "?" * (is_error and not finding.certain)
            trouble = Trouble.BLAMED if is_error else Trouble.WARNED
            found |= dict.fromkeys(finding.ranks, (state, trouble))
    return found


def _add_progress(row: TopRow, moments: RecentMoments, is_stepping: bool) -> None:
    now = moments.now
    since = moments.before if now.mean(STEP, moments.before) else None
    row.steps = int(now.value(names.STEP_CURRENT) or now.steps) or None
    row.step_s, row.loss = now.mean(STEP, since), now.loss
    for phases, waiting in _CLOCKS:
        means = {phase: now.mean(key, since) or 0.0 for phase, key in phases.items()}
        if whole := sum(means.values()):
            means["waiting"] = now.mean(waiting, since) or 0.0
            row.shares = {phase: mean / whole for phase, mean in means.items()}
            break
    if is_stepping and now.first_step_at:
        # Each step is timed from the end of the one before, so their sum dates the last step.
        # The timings of steps before a call to `configure` are missing, and are estimated.
        timed = now.timings.get(STEP, CallTime())
        untimed_s = max(now.steps - 1 - timed.calls, 0) * (now.mean(STEP) or 0)
        last_step_at = now.first_step_at + timed.total_s + untimed_s
        idle = now.time + (row.gauge(names.WORKER_SILENCE) or 0) - last_step_at
        if idle > max(_OVERDUE_S, _OVERDUE_STEPS * (row.step_s or 0)):
            row.idle_s = idle


def _row(job: LiveJob, rank: int, is_running: bool, is_hung: bool) -> TopRow:
    node, worker = job.nodes.get(rank), job.worker(rank)
    host = node.host if node else worker.host if worker else ""
    row = TopRow(rank, node, worker, host, "stalled" if is_hung else "running")
    row.lag_s = row.gauge(names.COLLECTIVE_LAG) or 0.0
    if node is None:
        row.state = "running" if worker and worker.is_alive() else "ended"
    elif not node.alive:
        row.state, row.trouble = "lost", Trouble.UNHEARD
    elif row.gauge(names.WORKER_UP) == 0:
        row.state, row.trouble, is_running = "exited", Trouble.UNHEARD, False
    elif (row.gauge(names.WORKER_SILENCE) or 0) >= _SILENT_S:
        row.state, row.trouble = "silent", Trouble.UNHEARD
    if worker:
        _add_progress(row, worker.moments, is_running)
    return row


def rows(job: LiveJob) -> list[TopRow]:
    states, is_running, is_hung = _states_in_report(job), job.is_running, job.is_hung
    found = [_row(job, rank, is_running, is_hung) for rank in job.ranks]
    for row in found:
        row.state, row.trouble = states.get(row.rank, (row.state, row.trouble))
    step_s = next((row.step_s for row in found if row.step_s), math.inf)

    def badness(row: TopRow) -> tuple[int, bool, float, float]:
        stopped_at = (row.steps or 0) if row.idle_s else math.inf
        lag = row.lag_s if row.lag_s >= _LATE_SHARE * step_s else 0.0
        return row.trouble, not row.has_bad_loss, stopped_at, -lag

    return sorted(found, key=badness)

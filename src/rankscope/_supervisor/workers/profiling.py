"""Seeing one `rankscope profile` through, on the workers of this node."""

from collections.abc import Sequence

from rankscope._base.text import seconds
from rankscope._model.messages import INTERVAL_S, ProfileCall, ProfileRequest, RankProfile
from rankscope._model.parts.profiling import Profiling
from rankscope._supervisor.workers.worker import WatchedWorker

# Each worker hears of the request with its next status. They all begin after that, at one step.
_LEAD_S = 1.6 * INTERVAL_S
_PATIENCE_S, _LONGEST_PAUSES = 10.0, 3
# Starting the profiler on a GPU, and writing a long trace, can each take many seconds.
_RUNNING_PATIENCE_S = 60.0


class ProfileRun:
    def __init__(
        self, call: ProfileCall, workers: Sequence[WatchedWorker], now: float, wall_time: float
    ) -> None:
        self._call = call
        self._waiting = [each for each in workers if each.rank in call.ranks]
        self._moved = {each.rank: (0, now) for each in self._waiting}
        self.outcomes: list[RankProfile] = []
        self._asked = list(self._waiting)
        self._tell(self._asked, call.steps, wall_time + _LEAD_S)

    def _tell(self, workers: Sequence[WatchedWorker], steps: int, begin_at: float = 0.0) -> None:
        for worker in workers:
            worker.inbox.tell(ProfileRequest(self._call.request_id, worker.rank, steps, begin_at))

    def cancel(self) -> None:
        self._tell(self._asked, 0)

    def advance(self, now: float) -> bool:
        """True once every rank has an outcome."""
        for worker in list(self._waiting):
            if (reason := self._outcome(worker, now)) is not None:
                self._waiting.remove(worker)
                self.outcomes.append(RankProfile(worker.rank, reason))
        return not self._waiting

    def _outcome(self, worker: WatchedWorker, now: float) -> str | None:
        status = worker.inbox.latest
        part = status.parts.get(Profiling) if status else None
        part = part if part and part.request_id == self._call.request_id else None
        if part and part.state in ("done", "refused"):
            return part.reason
        is_running = part is not None and part.state == "running"  # It then still writes its trace.
        if not worker.running or (status and status.ended_at and not is_running):
            return "the job ended"
        if status is None or worker.inbox.pid is None:
            return "still starting, or not a Python with rankscope"
        edges, since = self._moved[worker.rank]
        if part and part.edges != edges:
            self._moved[worker.rank] = part.edges, now
            return None
        rank = worker.evidence(now)
        least = _RUNNING_PATIENCE_S if is_running else _PATIENCE_S
        patience = self._call.timeout or max(least, _LONGEST_PAUSES * rank.longest_pause_s)
        if now - since < patience:
            return None
        self._tell([worker], 0)
        if part is None and rank.condition == "running":
            return "the request was not taken; does RANKSCOPE_DISABLE have `profile`?"
        state = f", and the process is {rank.condition}" * (rank.condition != "running")
        return (
            f"no step ended in {seconds(patience)}{state}. `rankscope stacks` shows where the job "
            "is, and --timeout waits longer"
        )

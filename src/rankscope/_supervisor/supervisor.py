"""Watching one attempt's workers on one node, a step at a time. It starts no thread itself."""

import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from rankscope._base import names
from rankscope._base.errors import Guard, warn, warn_once
from rankscope._base.records import Attributes
from rankscope._diagnosis.paces import latest_own_s
from rankscope._model import messages
from rankscope._model.codec import replace
from rankscope._model.evidence import Rank
from rankscope._model.finding import Details
from rankscope._model.nodes import JobStatus, NodeStatus, Placement, T, from_post, to_post
from rankscope._model.parts.memory import DeviceMemory, Resident
from rankscope._model.verdict import Verdict
from rankscope._supervisor.clock import Clock, RunningClock
from rankscope._supervisor.gpus.monitor import GpuMonitor
from rankscope._supervisor.nodes.exchange import Exchange
from rankscope._supervisor.nodes.leader import Leader, Listener
from rankscope._supervisor.workers.worker import WatchedWorker

# The exchange sees at most about this many statuses a second, whatever the job's size.
_POSTS_PER_SECOND = 100
_SETTLE_S = 12.0
_SETTLE_POLL_S = 0.05
# The store may end with the leader's process, so the others get this long to read the verdict.
_LINGER_S = 0.2
_LEADERS_KEY = "job"


class Policy(NamedTuple):
    hang_timeout: float
    fails_on_hang: bool = False


class Reporter(Listener, Protocol):
    def gauge(self, name: str, value: float, attributes: Attributes, unit: str = "") -> None: ...

    def show(self, job: JobStatus) -> None: ...

    def mask(self, value: Rank) -> Rank: ...

    def attempt_ended(self, verdict: Verdict) -> None: ...


class Supervisor:
    def __init__(
        self,
        place: Placement,
        workers: Sequence[WatchedWorker],
        exchange: Exchange,
        reporter: Reporter,
        policy: Policy,
        clock: Clock,
        hear_workers: Callable[[], None],
        memory_limit: Callable[[], tuple[int, int]],
    ) -> None:
        self._place, self._workers, self._exchange = place, workers, exchange
        self._reporter, self._policy, self._clock = reporter, policy, clock
        self._hear_workers, self._memory_limit = hear_workers, memory_limit
        self._period = max(messages.INTERVAL_S, place.nodes / _POSTS_PER_SECOND)
        self.idle_clock = RunningClock(clock, self._period)
        """The workers' methods take their `now` from it."""
        self._leader = Leader(place, policy.hang_timeout, self._period, reporter, self.idle_clock)
        self._status = NodeStatus(0)
        self._job, self._job_heard_at = JobStatus(), self.idle_clock.monotonic()
        self._last_read: dict[str, str] = {}
        self._next_round = 0.0
        self._is_tearing_down = False
        self._stop_reason: str | None = None
        self._ending: NodeStatus | None = None
        self._settling_since = self._concluded_at = self._give_up_at = float("inf")
        self.gpus = GpuMonitor(place.attempt, clock)
        self.looking = threading.RLock()
        """Held by whichever thread is looking at the workers."""
        self.ended_a_hang = self.posted_end = self.judged_here = self.done = False

    # What the launcher calls, from its own thread

    @property
    def job(self) -> JobStatus:
        return self._job

    def add(self, workers: Sequence[WatchedWorker]) -> None:
        self._workers = [*self._workers, *workers]

    def remove(self, worker: WatchedWorker) -> None:
        self._workers = [each for each in self._workers if each is not worker]

    def begin_teardown(self, reason: str | None = "failed") -> None:
        self._stop_reason, self._is_tearing_down = reason, True

    def end(self, ranks: Sequence[Rank], reason: str | None) -> None:
        """The workers are gone. The verdict follows in later steps, so no restart waits for it."""
        self._ending = NodeStatus(-1, list(ranks), reason, ended=True)

    def hurry(self, patience: float) -> None:
        self._give_up_at = min(self._give_up_at, self._clock.monotonic() + patience)

    # The steps

    def step(self) -> float:
        """Returns how long to wait before the next."""
        if self._ending is None:
            with Guard("watching the workers"), self.looking:
                self._look()
            with Guard("assessing the job"):
                if self._clock.monotonic() >= self._next_round:
                    self._next_round = self._clock.monotonic() + self._period - 0.05
                    self._confer(post=True)
                self._act()
                self._show()
            return messages.INTERVAL_S
        done = True  # If settling raises, it is not tried again.
        with Guard("settling the attempt's verdict"):
            done = self._settle(self._ending)
        self.done = done
        lingering = self._clock.monotonic() - self._settling_since > 2
        return self._period if lingering else _SETTLE_POLL_S * self._period * 2

    def _look(self) -> None:
        self._hear_workers()
        self.gpus.listen(in_use=not self._is_tearing_down)
        now, timeout = self.idle_clock.monotonic(), self._policy.hang_timeout
        for worker in self._workers:
            worker.look(now)
            if self._is_tearing_down:
                worker.fetch_stack_if_frozen(now)
        if self._is_tearing_down or self.ended_a_hang:
            reason = "failed" if self.ended_a_hang else self._stop_reason
            self._status = replace(self._status, serial=self._status.serial + 1, stop_reason=reason)
            return
        workers = self._workers
        ranks = [self._evidence(worker, now) for worker in workers]
        for worker, rank in zip(workers, ranks, strict=True):
            if 0 < timeout <= rank.idle_s and any(map(_has_begun, ranks)):
                worker.investigate(now)
        self._status = NodeStatus(self._status.serial + 1, ranks)

    def _evidence(self, worker: WatchedWorker, now: float) -> Rank:
        rank = self._reporter.mask(self.gpus.complete(worker.evidence(now)))
        memory = worker.memory
        memory.note(rank.steps or rank.moves, rank.part(Resident), now)
        growing = memory.growing(lambda: self._room(worker))
        whole = replace(rank, parts=rank.parts.updated(growing)) if growing else rank
        if worker.running and (request := memory.censuses.request(whole, now)):
            worker.inbox.tell(request)
        if memory.censuses.has_begun:
            return replace(whole, parts=whole.parts.updated(memory.censuses.stand_in(whole, now)))
        # The leader has no use for the samples of a rank that has never grown steadily.
        if (device := rank.part(DeviceMemory)) and device.windows:
            return replace(rank, parts=rank.parts.updated(replace(device, windows=[])))
        return rank

    def _room(self, worker: WatchedWorker) -> tuple[int, int, bool]:
        """The worker's nearest limit, how much of it is free, and whether others share it."""
        limit, free = self._memory_limit()
        own = worker.processes.address_space() if worker.processes else None
        return (*own, False) if own and own[1] < free else (limit, free, True)

    def _confer(self, post: bool) -> None:
        """Node 0 reads every node's status, and posts the job's. The others do the reverse."""
        me, exchange, leader = self._place.node_rank, self._exchange, self._leader
        if post and me:
            exchange.post(str(me), to_post(self._status))
        leader.hear({me: self._status})
        if me == 0:
            others = self._read_new(NodeStatus, [str(n) for n in range(1, self._place.nodes)])
            leader.hear({int(node): status for node, status in others.items()})
            self._job = leader.assess(hears_others=exchange.connected)
            if not leader.heard_all_ends:
                self._post_job()
            return
        job = self._read_new(JobStatus, [_LEADERS_KEY]).get(_LEADERS_KEY)
        now = self.idle_clock.monotonic()
        if job:
            self._job, self._job_heard_at = job, now
            leader.hand_back(job)
        elif not self._job.verdict and (
            not exchange.connected or now - self._job_heard_at > 2 * leader.silent_after
        ):
            self._job = leader.assess(hears_others=False)

    def _read_new(self, kind: type[T], keys: Sequence[str]) -> dict[str, T]:
        """The posts that have changed since they were last read."""
        found = {}
        for key, text in (self._exchange.read(keys) if keys else {}).items():
            if text != self._last_read.get(key):
                self._last_read[key] = text
                if status := from_post(kind, text):
                    found[key] = status
                else:
                    warn_once(
                        "another node runs a different version of rankscope, and is not heard"
                    )
        return found

    def _post_job(self) -> None:
        """Without the findings' details, which are large and which only the leader records."""
        job = self._job
        if verdict := job.verdict:
            findings = [replace(each, details=Details()) for each in verdict.findings]
            cause = verdict.cause and replace(verdict.cause, details=Details())
            job = replace(job, verdict=replace(verdict, findings=findings, cause=cause))
        self._exchange.post(_LEADERS_KEY, to_post(job))

    def _act(self) -> None:
        for worker in self._workers if self._job.wants_dumps else ():
            worker.request_dump_if_waiting()
        is_due = self._policy.fails_on_hang and self._job.hung is not None
        if is_due and not (self.ended_a_hang or self._is_tearing_down):
            self.ended_a_hang = True
            warn("ending this attempt, as RANKSCOPE_ON_HANG=fail asks")
            with self.looking:
                for worker in self._workers:
                    worker.kill()

    def _show(self) -> None:
        gauge, job, now = self._reporter.gauge, self._job, self.idle_clock.monotonic()
        self._reporter.show(job)
        gauge(names.JOB_HUNG, int(job.hung is not None), {})
        paces = {
            rank.rank: (latest_own_s(rank), job.usual_by_group.get(rank.peer_group))
            for rank in self._status.ranks
        }
        for worker in self._workers:
            rank = {names.RANK: worker.rank}
            gauge(names.WORKER_UP, int(worker.running), rank)
            gauge(names.WORKER_SILENCE, int(worker.silence(now)), rank, "s")
            gauge(names.WORKER_HUNG, int(worker.rank in (job.hung or ())), rank)
            gauge(names.WORKER_STRAGGLING, int(worker.rank in job.stragglers), rank)
            if worker.memory.total:
                gauge(names.WORKER_MEMORY, worker.memory.total, rank, "By")
            own_s, usual_s = paces.get(worker.rank, (None, None))
            if own_s and usual_s is not None:
                gauge(names.COLLECTIVE_LAG, max(own_s - usual_s, 0.0), rank, "s")

    def _settle(self, ending: NodeStatus) -> bool:
        """One step toward the verdict on an attempt that has ended. True once it is reported."""
        now, leads, exchange = self._clock.monotonic(), self._place.node_rank == 0, self._exchange
        if now >= self._concluded_at:
            return now >= self._concluded_at + _LINGER_S
        if not self.posted_end:
            job = self._job  # Its gauges of hangs and stragglers go back to zero.
            self._job = JobStatus(
                job.serial, verdict=job.verdict, training=job.training, stalls=job.stalls
            )
            self._show()
            self._status, self._settling_since = ending, now
            self._leader.hear({self._place.node_rank: ending})
            if not leads:
                exchange.post(str(self._place.node_rank), to_post(ending))
            self.posted_end = True
            if ending.stop_reason:
                self.hurry(max(_SETTLE_S, 3 * self._period) * (1 if leads else 1.25))
        # A node whose workers finished has nothing to learn, unless it leads.
        if exchange.connected and (ending.stop_reason or leads) and now < self._give_up_at:
            self._confer(post=False)
            if not (self._job.verdict or (leads and self._leader.heard_all_ends)):
                return False
        if self._job.verdict is None:
            self._job = self._leader.conclude(hears_others=leads and exchange.connected)
            self.judged_here = True
            # Nodes that still run may yet fail, and must then judge for themselves.
            is_early = not (ending.stop_reason or self._job.failing or self._leader.heard_all_ends)
            if leads and not is_early:
                self._post_job()
        assert self._job.verdict
        self._reporter.attempt_ended(self._job.verdict)
        self._concluded_at = self._clock.monotonic()
        return not (leads and exchange.connected and ending.stop_reason)


def _has_begun(rank: Rank) -> bool:
    return rank.has_begun or bool(rank.stack.waits_in)

"""One attempt under `rankscope exec`: adding its ranks as they register, and ending it."""

from collections.abc import Collection
from dataclasses import dataclass

from rankscope._base.errors import warn_once
from rankscope._base.text import plural
from rankscope._launchers.command.attempt_end import AttemptContext, EndDetector
from rankscope._launchers.command.peers import Peers
from rankscope._launchers.command.process_table import ProcessTable
from rankscope._launchers.command.ranks import RankMap, TrackedProcess
from rankscope._model.command import RankAssigned
from rankscope._supervisor.attempt import Attempt
from rankscope._supervisor.supervisor import Supervisor

# After the group is formed, warn about ranks and tasks that have not been heard for this long.
_UNHEARD_AFTER_S, _UNHEARD_PER_NODE_S = 10.0, 0.03
_ADVICE = (
    "Give them one RANKSCOPE_DIR on a shared file system, or pass all their folders to `report`."
)


@dataclass
class CommandState:
    signalled_at: float | None = None
    """When the command was last told to stop."""
    exit_code: int | None = None


class CommandAttempt:
    """Does for the supervisor's `Attempt` what torchrun's agent does under torchrun."""

    def __init__(
        self,
        attempt: Attempt,
        rank_map: RankMap,
        table: ProcessTable,
        peers: Peers,
        command: CommandState,
    ) -> None:
        self.attempt, self.place = attempt, attempt.place
        self.ended_at, self.end_reason = 0.0, ""
        self._table, self._peers, self._command = table, peers, command
        self._ranks: dict[int, TrackedProcess] = {}
        self._detector = EndDetector()
        self._began_without_group = not any(each.has_joined for each in rank_map.ranks.values())

    @property
    def rank_keys(self) -> set[int]:
        return {each.key for each in self._ranks.values()}

    @property
    def supervisor(self) -> Supervisor:
        assert self.attempt.supervisor
        return self.attempt.supervisor

    def add_ranks(self, rank_map: RankMap) -> None:
        attempt, known = self.attempt, self.rank_keys
        new = {
            rank: process
            for rank, process in sorted(rank_map.ranks.items())
            if process.key not in known and (rank not in self._ranks or self._is_stand_in(rank))
        }
        if not new or rank_map.world_size != self.place.world_size:
            return
        for rank in new.keys() & self._ranks.keys():
            attempt.remove_worker(self._ranks[rank].key)
        self._ranks |= new
        for rank, process in new.items():
            stated = process.place.local_rank
            local_rank = rank - min(self._ranks) if stated is None else stated
            attempt.add_worker(process.key, rank, local_rank)
            self._table.inbox(process.key).tell(self.assignment_for(process.key))
        attempt.watch({each.key: self._table.handles[each.key] for each in new.values()})

    def remove_rank(self, key: int) -> None:
        self._ranks = {rank: each for rank, each in self._ranks.items() if each.key != key}
        self.attempt.remove_worker(key)

    def _is_stand_in(self, rank: int) -> bool:
        """A process that has neither joined a group nor trained gives its rank up to another."""
        holder = self._ranks[rank]
        is_proven = holder.has_joined or self._table.has_stepped(holder)
        return not is_proven and self._detector.failed_at is None

    def assignment_for(self, key: int) -> RankAssigned:
        return RankAssigned(self.attempt.assignment(key), self.attempt.traceparent(key))

    def end_if_superseded(self, now: float) -> bool:
        """End an attempt that began without a group, once a group of another size is made."""
        sizes = {each.place.world_size for each in self._table.all() if each.has_joined}
        if not (self._began_without_group and sizes - {self.place.world_size}):
            return False
        self._end(now, {each.key: each.code or 0 for each in self._ranks.values()})
        return True

    def end_if_over(self, now: float) -> bool:
        ranks, had_failed = list(self._ranks.values()), self._detector.failed_at is not None
        formed = [each.formed_at for each in ranks if each.formed_at]
        if formed and now - min(formed) > _UNHEARD_AFTER_S + _UNHEARD_PER_NODE_S * self.place.nodes:
            self.warn_about_unseen_ranks()
        is_over = self._detector.is_over(ranks, self._context(), now)
        if self._detector.failed_at is not None and not had_failed:
            self.begin_teardown(now)
        if is_over:
            self._end(now, {each.key: each.code for each in ranks})
        return is_over

    def _context(self) -> AttemptContext:
        place, supervisor, ranks = self.place, self.supervisor, self._ranks.values()
        running = [self.attempt.workers[each.key] for each in ranks if not each.has_ended]
        now = supervisor.idle_clock.monotonic()
        # Tasks that train without a group may be the trials of a sweep, which fail independently.
        trains_alone = all(not each.has_joined and self._table.has_stepped(each) for each in ranks)
        return AttemptContext(
            signalled_at=self._command.signalled_at,
            command_code=self._command.exit_code,
            failing_elsewhere=supervisor.job.failing and not trains_alone,
            has_peers=place.nodes > 1,
            expects_more=len(ranks) < place.world_size // place.nodes,
            least_idle_s=min((worker.idle_s(now) for worker in running), default=0.0),
        )

    def begin_teardown(self, now: float, stop_signal: int = 0, alive: Collection[int] = ()) -> None:
        """A failed command is posted as `failed`, since that makes the other tasks end too."""
        reason = self._detector.reason(self._context(), now)
        self.attempt.begin_teardown(stop_signal, alive, "failed" if reason == "error" else reason)

    def _end(self, now: float, codes: dict[int, int | None]) -> None:
        ranks = list(self._ranks.values())
        self._peers.wait_for_store()
        reason = self._detector.reason(self._context(), now)
        self.begin_teardown(now, alive=self._detector.stopped(ranks))
        self.attempt.end(codes, reason, overran=True)
        for process in ranks:
            if process.has_ended or reason:
                self._table.forget(process.key)
        for process in self._table.all():
            process.is_left_over = not process.has_joined
        self.ended_at, self.end_reason = now, reason or ""

    def warn_about_unseen_ranks(self) -> None:
        place, rendezvous = self.place, self._peers.rendezvous
        unheard = place.nodes - self.supervisor.job.nodes_heard
        if place.nodes == 1 and (unseen := place.world_size - len(self._ranks)):
            some = f"{plural(unseen, 'rank')} of {place.world_size}"
            problem = f"{some} did not start under this command, and cannot be seen from here"
            warn_once(problem, "unseen")
        elif rendezvous and rendezvous.store is None:
            warn_once(f"cannot hear the job's other tasks, so this one sees only itself. {_ADVICE}")
        elif place.node_rank == 0 and unheard > 0:
            problem = f"cannot hear {unheard} of the job's {place.nodes} tasks, or see their ranks"
            warn_once(f"{problem}. {_ADVICE}", "unheard")

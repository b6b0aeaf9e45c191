"""This task's contact with the job's other tasks: when to look for them, and how long to wait."""

from collections.abc import Callable

from rankscope._base.job import launch
from rankscope._base.system.threads import Condition, Deadline
from rankscope._launchers.command.ranks import TrackedProcess
from rankscope._launchers.command.rendezvous import TaskRendezvous
from rankscope._model.command import LeaderAddress, LookUpLeader, Order, PublishLeader
from rankscope._model.command_parent import Plan
from rankscope._model.job_key import JobKey

_BRIEF_WAIT_S = 1.5


def _wait_briefly(condition: Condition) -> None:
    Deadline(_BRIEF_WAIT_S).wait(condition)


class Peers:
    def __init__(
        self,
        plan: Plan,
        start: Callable[[TaskRendezvous], None] = TaskRendezvous.start,
        wait: Callable[[Condition], None] = _wait_briefly,
    ) -> None:
        """`start` has a rendezvous take its steps, and `wait` waits briefly for their result."""
        self.rendezvous: TaskRendezvous | None = None
        """None while this task is not known to have peers."""
        self.own_key = JobKey.new(plan.job_id)
        self.has_finished_lookup = False
        """The process group's store has given the leader's address, or never will."""
        self._plan, self._start, self._wait = plan, start, wait
        self._store_host, self._has_sent_order = "", False
        if plan.task.total > 1 and (plan.master or launch.launchers_job_id()):
            self.join(plan.task.number, plan.master)

    def join(self, node_rank: int, master: str) -> TaskRendezvous:
        if self.rendezvous is None:
            plan = self._plan
            scheduler_id = launch.launchers_job_id() if plan.task.total > 1 else None
            self.rendezvous = TaskRendezvous(
                node_rank == 0, plan.root, master, self.own_key, scheduler_id
            )
            self._start(self.rendezvous)
        return self.rendezvous

    @property
    def knows_job_id(self) -> bool:
        return self.rendezvous is None or self.rendezvous.key is not None

    def wait_for_store(self) -> None:
        if rendezvous := self.rendezvous:
            self._wait(lambda: rendezvous.store is not None)

    # Tasks that share no folder get the leader's address through their ranks' process group.

    def note_group_formed(self, process: TrackedProcess | None, store_host: str) -> None:
        self._store_host = store_host
        self.has_finished_lookup |= not store_host
        if process and self._plan.task.total > 1 and process.place.world_size != 1:
            self.join(self._plan.task.number, process.master)

    def take_order(self) -> Order | None:
        """Return what one rank must do in its group's store. The order is given only once."""
        rendezvous = self.rendezvous
        if self._has_sent_order or not (rendezvous and self._store_host):
            return None
        self._has_sent_order = True
        if rendezvous.leads:
            self._wait(lambda: rendezvous.key is not None)
            return PublishLeader(rendezvous.listen(self._store_host))
        return None if rendezvous.store else LookUpLeader()

    def note_leader(self, address: LeaderAddress | None) -> None:
        if self.rendezvous and address:
            self.rendezvous.connect(address, self._store_host)
        self.has_finished_lookup = True

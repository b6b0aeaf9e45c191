"""Turning the processes under one command into a job with attempts, one step at a time.

The caller passes in the time and each event, so this runs in tests with no process and no thread.
"""

import math
import signal
from collections.abc import Sequence

from rankscope._base import names
from rankscope._base.errors import warn
from rankscope._launchers.command import job_end
from rankscope._launchers.command.attempt import CommandAttempt, CommandState
from rankscope._launchers.command.peers import Peers
from rankscope._launchers.command.process_table import ProcessTable
from rankscope._launchers.command.ranks import RankMap, TrackedProcess, assign_ranks, place_node
from rankscope._launchers.command.worlds import OtherWorlds
from rankscope._model.command import GroupFormed, JobAssigned, Order, Register, Stage
from rankscope._model.command_parent import Plan, Task
from rankscope._model.job_key import JobKey
from rankscope._model.nodes import Placement
from rankscope._supervisor.job import Job
from rankscope._supervisor.nodes.exchange import NoExchange
from rankscope._supervisor.output.streams import Streams
from rankscope._supervisor.workers.status_server import StatusServer

# The longest that an attempt's start waits for the rest of this node's ranks to register.
_LOCAL_RANKS_S = 30.0


class CommandController:
    def __init__(
        self,
        plan: Plan,
        job: Job,
        table: ProcessTable,
        peers: Peers,
        shared: tuple[StatusServer, Streams],
        hang_timeout: float,
    ) -> None:
        self.table, self.peers, self.command = table, peers, CommandState()
        self._plan, self._job, self._shared = plan, job, shared
        self._ranks_timeout = min(hang_timeout / 2, _LOCAL_RANKS_S) or _LOCAL_RANKS_S
        self._job_id_timeout = hang_timeout or math.inf
        self._running: CommandAttempt | None = None
        self._last: CommandAttempt | None = None
        """The latest attempt that has ended."""
        self._attempts, self._others = 0, OtherWorlds(plan.task)
        self._owes_verdict = self._has_handed_over = False

    @property
    def is_done(self) -> bool:
        return self.command.exit_code is not None and self._running is None

    @property
    def _rank_keys(self) -> set[int]:
        return self._running.rank_keys if self._running else set()

    # Events

    def register(self, request: Register, pid: int, now: float) -> bool:
        """Returns False, and registers nothing, if the process belongs to another world."""
        if not self._plan.is_watch and self._others.holds(
            request, self.table.all(), self._rank_keys
        ):
            return False
        self.table.register(request, pid, self._rank_keys, now)
        return True

    def note_group_formed(self, request: GroupFormed, now: float) -> Order | None:
        if process := self.table.tracked.get(request.key):
            process.formed_at = now
        self.peers.note_group_formed(process, request.store_host)
        return self.peers.take_order()

    def note_signal(self, number: int, now: float) -> None:
        self.command.signalled_at = now
        status = self.table.inbox(self._plan.pid).latest
        if self._running and number == signal.SIGTERM and status and status.sigterm_pipe:
            self._running.begin_teardown(now, number)  # The command has no handler, and will die.

    def note_command_exit(self, code: int) -> None:
        self.command.exit_code = code
        self.table.note_exit(self._plan.pid, code)

    def hand_over_to_agent(self, key: int) -> str | None:
        """Return the id for a torchrun agent's job, if the output so far belongs to that job."""
        if key in self.table.tracked:
            self.table.forget(key)
        is_first = not (self._has_handed_over or self._attempts or self.peers.rendezvous)
        job_id, self.peers.own_key = self.peers.own_key.job_id, JobKey.new()
        self._has_handed_over = True
        return job_id if is_first else None

    def hand_over_to_own_watch(self, key: int) -> None:
        if self._running and key in self._running.rank_keys:
            self._running.remove_rank(key)
        if key in self.table.tracked:
            self.table.forget(key)
        self._has_handed_over = True

    def assignment_for(self, key: int) -> Order | None:
        running = self._running
        return running.assignment_for(key) if running and key in running.rank_keys else None

    # Steps

    def step(self, now: float) -> None:
        if (rendezvous := self.peers.rendezvous) and rendezvous.key:
            self._job.rename(rendezvous.key.job_id)
        if self._running and self._running.end_if_superseded(now):
            self._note_attempt_ended()
        rank_map = assign_ranks(self.table.all(), self._plan.task)
        if self._running is None:
            self._begin_if_due(rank_map, now)
        if self._running:
            self._running.add_ranks(rank_map)
            if self._running.end_if_over(now):
                self._note_attempt_ended()
            else:
                self._warn_about_extra_trainers()
        in_group = [each for each in self.table.all() if each.formed_at and not each.has_ended]
        if in_group and (order := self.peers.take_order()):
            self.table.inbox(in_group[0].key).tell(order)
        if self._owes_verdict and self._last and not self.is_done:
            self._owes_verdict = not job_end.print_verdict_early(self._job, self._last, now)

    def finish(self, now: float) -> None:
        if self._has_handed_over and self._last is None:
            self._job.abandon()
            return
        rendezvous, task = self.peers.rendezvous, self._plan.task
        key = rendezvous.final_key() if rendezvous else self.peers.own_key
        self._job.start(key, task.number == 0)
        job_end.end_job(self._job, task, self.command, self._last, now)

    def _note_attempt_ended(self) -> None:
        self._running, self._last, self._owes_verdict = None, self._running, True

    def _warn_about_extra_trainers(self) -> None:
        """Trainings that run side by side all state the same rank, and only one can have it."""
        table, rank_keys = self.table, self._rank_keys
        for process in table.all():
            if process.key not in rank_keys and process.has_ended and table.has_stepped(process):
                ended = "finished" if process.code == 0 else "failed"
                warn(f"process {process.key} trained beside the ranks, unwatched, and has {ended}")
                table.forget(process.key)

    # The start of an attempt

    def _starts_attempt(self, process: TrackedProcess) -> bool:
        if process.is_left_over or (self._has_handed_over and process.stage is Stage.STARTED):
            return False
        if process.has_joined or self.table.has_stepped(process):
            return True
        if self._plan.is_watch and process.role and process.place.rank is not None:
            return not self._attempts  # A server may never step, nor join a group.
        if self._attempts:  # The weaker signs below may come from the remains of a failed attempt.
            return False
        has_failed = process.has_failed and process.stage > Stage.STARTED
        if has_failed or self.command.exit_code is not None:
            return True
        if self.peers.rendezvous and self.peers.rendezvous.ranks_are_tasks:
            return True
        status = self.table.inbox(process.key).latest
        return bool(status and status.has_begun and process.place.rank is not None)

    def _begin_if_due(self, rank_map: RankMap, now: float) -> None:
        task, ranks = self._plan.task, list(rank_map.ranks.values())
        if not any(map(self._starts_attempt, ranks)):
            return
        is_ending = self.command.exit_code is not None or any(each.has_ended for each in ranks)
        waited = now - max(each.registered_at for each in ranks)
        if self._plan.is_one_rank and ranks[0].has_joined:
            task = Task(min(rank_map.ranks), rank_map.world_size)
        node = place_node(rank_map, task, math.inf if is_ending else now)
        if node is None and not (is_ending or waited >= self._ranks_timeout):
            return
        node = node or task
        place = Placement(self._attempts, node.number, node.total, rank_map.world_size)
        if key := self._job_key(place, ranks, is_ending, waited):
            self._begin(key, place, rank_map)

    def _job_key(
        self, place: Placement, ranks: Sequence[TrackedProcess], is_ending: bool, waited: float
    ) -> JobKey | None:
        """Return the job's key, or None while the leader's key is still worth waiting for."""
        peers = self.peers
        if place.nodes == 1:
            # If there are other tasks, they are separate jobs, as in a sweep.
            had_peers, peers.rendezvous = peers.rendezvous is not None, None
            return JobKey.new() if had_peers else peers.own_key
        master = next((each.master for each in ranks if each.master), "")
        rendezvous = peers.join(place.node_rank, master)
        if is_ending or rendezvous.leads:
            peers.wait_for_store()
        elif not (rendezvous.key or peers.has_finished_lookup or waited >= self._job_id_timeout):
            return None
        key = rendezvous.final_key()
        rendezvous.announces_ranks_are_tasks |= place.nodes == place.world_size
        return key

    def _begin(self, key: JobKey, place: Placement, rank_map: RankMap) -> None:
        leads, rendezvous = place.node_rank == 0, self.peers.rendezvous
        roles = {each.role for each in rank_map.ranks.values()}
        if len(roles) == 1 and (role := roles.pop()):
            exporter = self._job.exporter
            exporter.identity.update({names.ROLE: exporter.masker.mask_now(role)})
        self._job.start(key, leads)
        exchange = rendezvous.exchange(place.attempt) if rendezvous else NoExchange()
        ranks = sorted(rank_map.ranks)
        attempt = self._job.begin_attempt(place, ranks, exchange, leads, self._shared)
        self._running = CommandAttempt(attempt, rank_map, self.table, self.peers, self.command)
        self._attempts += 1
        self._running.add_ranks(rank_map)
        for other in self.table.tracked.keys() - self._rank_keys:  # Such as the ranks' parent.
            inbox = self.table.inbox(other)
            inbox.output.attributes = place.attributes()
            inbox.tell(JobAssigned(key.job_id, place.attempt))

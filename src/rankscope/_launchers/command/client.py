"""Runs in each Python under the command, and tells the supervisor when it acts as a rank."""

import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from rankscope._base.errors import Guard
from rankscope._base.job import identity, launch
from rankscope._base.job.identity import ASSIGNMENT_VARIABLE, Assignment
from rankscope._base.job.launch import Place
from rankscope._base.state import process
from rankscope._base.system.descriptors import inode
from rankscope._base.system.helpers import is_listening
from rankscope._base.system.threads import start_thread
from rankscope._launchers import remove_boot_variables
from rankscope._launchers.command import exit_status, hooks
from rankscope._launchers.command.plan import (
    ANCESTOR_VARIABLE,
    COMMAND_VARIABLE,
    OUTER_ROLE_VARIABLE,
    ROOT_VARIABLE,
)
from rankscope._model import codec, command
from rankscope._model.command import LeaderAddress, Order, Request, Stage, SupervisorReply
from rankscope._model.command_parent import Ancestor
from rankscope._probes import worker
from rankscope._probes.channel import send_request
from rankscope._telemetry import exits, runtime

_LEADER_KEY = "rankscope/leader"
_REPLY_S, _LOOK_UP_S = 3.0, 30.0


def _default_store() -> Any:
    c10d = sys.modules.get("torch.distributed.distributed_c10d")
    return c10d._get_default_store() if c10d and c10d.is_initialized() else None


def store_address() -> tuple[str, int]:
    """Return the host and port of the default group's store. The host is empty if it has none."""
    store = _default_store()
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return getattr(store, "host", ""), getattr(store, "port", 0)


def _set_assignment(assignment: Assignment) -> None:
    os.environ[ASSIGNMENT_VARIABLE] = codec.to_json(assignment)


def _refresh_resource() -> None:
    if pipeline := runtime.started():
        pipeline.find_place()


class SupervisorClient:
    """A fork inherits this object, but is unknown to the supervisor until it registers itself."""

    def __init__(
        self,
        assigned: Assignment,
        start_own_watch: Callable[[Place, str], object],
        is_watch: bool = False,
    ) -> None:
        """`start_own_watch` is given the place and the master of a rank of another world."""
        self._start_own_watch = start_own_watch
        self._address = assigned.address
        self._watched_pid = os.getpid() if is_watch else 0
        self._registered_pid = 0
        self._place = Place()
        self._has_joined = False
        hooks.report_to(self)

    def boot(self) -> None:
        # The variables can reach another host, or a batch job that the command has submitted.
        if not is_listening(self._address):
            self.leave()
            return
        worker.prepare(self._address)
        hooks.observe_torch()
        if any(word.startswith("from multiprocessing.") for word in sys.orig_argv):
            return  # It may be a loader's worker. The hook on `mp.spawn` registers real ranks.
        place = launch.place()
        ancestor = codec.from_json(Ancestor, os.environ.get(ANCESTOR_VARIABLE, "[]"))
        if place != ancestor.place:
            self.register(Stage.NUMBERED, place)
        elif ancestor.pid in (0, os.getpid()):
            self.register(Stage.STARTED, place)

    @property
    def _is_watch(self) -> bool:
        return self._watched_pid == os.getpid()

    @property
    def _is_registered(self) -> bool:
        return self._registered_pid == os.getpid()

    def on_optimizer(self) -> None:
        if not (self._is_registered and identity.process_kind() == "worker"):
            place = self._place if self._is_registered else launch.place()
            self.register(Stage.TRAINING, Place(0, 0, 0, 1) if place == Place() else place)

    def on_joining(self, world_size: int, rank: int, init_method: str | None) -> None:
        from urllib.parse import parse_qsl, urlsplit

        url, found = urlsplit(init_method or ""), launch.place()
        stated = dict(parse_qsl(url.query))
        local_rank = self._place.local_rank if self._is_registered else None
        place = Place(
            rank if rank >= 0 else int(stated["rank"]) if "rank" in stated else found.rank,
            found.local_rank if local_rank is None else local_rank,
            None,
            world_size if world_size > 0 else int(stated.get("world_size", found.world_size or 0)),
        )
        if place.rank is not None and place.world_size:
            self.register(Stage.JOINED, place, master=url.netloc + url.path)

    def on_joined(self, group: Any) -> None:
        self.register(Stage.JOINED, Place(group.rank(), self._place.local_rank, None, group.size()))
        if self._is_registered and self._address:
            self._ask(command.GroupFormed(os.getpid(), store_address()[0]))

    def register(
        self, stage: Stage, place: Place, spawned: int | None = None, master: str = ""
    ) -> None:
        """This does nothing after a group is joined, so a rank's own children are never ranks."""
        if self._has_joined or not (self._address and (assigned := identity.assignment())):
            return
        if stage is Stage.TRAINING and self._stands_alone():
            self._watch_itself(Place(0, 0, 0, 1), "")
            return
        pid, is_new = os.getpid(), not self._is_registered
        self._registered_pid, self._place, self._has_joined = pid, place, stage is Stage.JOINED
        if self._has_joined:
            remove_boot_variables()
        else:
            os.environ[ANCESTOR_VARIABLE] = codec.to_json(Ancestor(pid, launch.place()))
        _set_assignment(assigned._replace(place=place))
        request = command.Register(pid, stage, place, spawned, master or launch.master())
        request.role = launch.role()
        # The command already has its own pipes, and its parent reports its exit code.
        is_command = self._is_watch or os.environ.get(COMMAND_VARIABLE) == str(os.getppid())
        if is_new and not is_command:
            request.streams = [inode(1), inode(2)]
        if is_new and (self._is_watch or not is_command):
            request.status_file = exit_status.write_at_exit()
        if is_new:
            worker.attach(self._address, pid, self._carry_out)
        # The command starts before the supervisor does, and must not wait for it.
        reply = self._ask(request, 0 if is_command and stage < Stage.TRAINING else _REPLY_S)
        if reply.is_other_world:
            self._watch_itself(place, request.master)
        elif stage >= Stage.TRAINING:
            identity.become("worker")
            if not runtime.settled():
                runtime.start_for_job()
            else:
                _refresh_resource()

    def _stands_alone(self) -> bool:
        """Whether the command has given this process a role of its own, and no rank."""
        is_unnumbered = self._place.local_rank is None and "RANK" not in os.environ
        has_own_role = launch.role() not in ("", os.environ.get(OUTER_ROLE_VARIABLE))
        is_task = (launch.place().world_size or 1) > 1
        return has_own_role and is_unnumbered and not (is_task or self._is_watch)

    def _watch_itself(self, place: Place, master: str) -> None:
        """A world with no role is called by its script, or else by its port."""
        assigned, script = identity.assignment(), identity.script_name(sys.argv[0])
        if not launch.role():
            is_same = assigned and script == assigned.service_name
            port = os.path.basename(master.rpartition(":")[2])
            os.environ["RANKSCOPE_ROLE"] = f"world-{port}" if is_same else script
        self._hand_over(command.WorldLeft(os.getpid(), [inode(1), inode(2)]))
        self._start_own_watch(place, master)

    def _ask(self, request: Request, timeout: float = _REPLY_S) -> SupervisorReply:
        reply, descriptors = send_request(self._address, request, timeout)
        for number, descriptor in zip(reply.streams, descriptors, strict=False):
            os.dup2(descriptor, number)
        for descriptor in descriptors:
            os.close(descriptor)
        for order in reply.orders:
            self._carry_out(order)
        return reply

    def _carry_out(self, order: Order) -> None:
        """This runs on the job's thread or on the monitor's."""
        match order:
            case command.RankAssigned(assignment=assigned):
                if self._is_watch:  # The supervisor exits first, so the worker ships its journal.
                    assigned = assigned._replace(collector_id="")
                _set_assignment(assigned)
                os.environ["TRACEPARENT"] = order.traceparent
                identity.become("worker")
                _refresh_resource()
            case command.JobAssigned(job_id=job_id, attempt=attempt):
                if known := identity.assignment():
                    _set_assignment(known._replace(job_id=job_id, attempt=attempt, place=Place()))
                    _refresh_resource()
            case command.PublishLeader():
                if (store := _default_store()) is not None:
                    store.set(_LEADER_KEY, codec.to_json(order.address))
            case command.LookUpLeader():
                start_thread("look-up", self._look_up_leader)

    def _look_up_leader(self) -> None:
        pause, deadline = 0.01, time.monotonic() + _LOOK_UP_S
        found = None
        with suppress(RuntimeError, ValueError, codec.Invalid):  # The group's store may be gone.
            while found is None and time.monotonic() < deadline:
                if (store := _default_store()) is None or exits.is_exiting():
                    break
                if store.check([_LEADER_KEY]):
                    found = codec.from_json(LeaderAddress, store.get(_LEADER_KEY))
                del store  # Holding it during the sleep would keep a destroyed group's port open.
                time.sleep(0 if found else (pause := min(pause * 2, 2.0)))
        send_request(self._address, command.LeaderLookedUp(os.getpid(), found), 0)

    def on_child_collected(self, result: tuple[int, int]) -> None:
        """Pass on the result of `waitpid`, since only a parent learns how a process ended."""
        pid, status = result
        if pid and self._address and (os.WIFEXITED(status) or os.WIFSIGNALED(status)):
            code = os.waitstatus_to_exitcode(status)
            send_request(self._address, command.ProcessExited(pid, code), 0)

    def become_agent(self) -> None:
        """Hand supervision to the torchrun agent in this process, which knows its workers best."""
        if self._has_joined or not (self._address and identity.assignment()):
            return
        reply = self._hand_over(command.AgentStarted(os.getpid(), [inode(1), inode(2)]))
        process.proposed_job_id = reply.job_id
        from rankscope._launchers.torchrun.launcher import observe_all_agents

        observe_all_agents()

    def _hand_over(self, request: Request) -> SupervisorReply:
        """Leave this supervisor for another, whose journal will lie beside its own."""
        root, assigned = os.environ.get(ROOT_VARIABLE), identity.assignment()
        if worker.current:
            worker.current.detach()
        with Guard("flushing"):
            runtime.shutdown()
        reply = self._ask(request)
        self.leave()
        if root and assigned and os.environ.get("RANKSCOPE_DIR") in (None, assigned.directory):
            os.environ["RANKSCOPE_DIR"] = root
        return reply

    def leave(self) -> None:
        """Stop reporting to the supervisor, from this process and from those that it starts."""
        self._address = ""
        remove_boot_variables()
        for name in (ASSIGNMENT_VARIABLE, ANCESTOR_VARIABLE, OUTER_ROLE_VARIABLE, ROOT_VARIABLE):
            os.environ.pop(name, None)

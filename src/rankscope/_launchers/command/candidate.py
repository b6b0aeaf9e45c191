"""Inside a process that may turn out to be a rank: telling the supervisor what it does."""

import json
import os
import sys
import time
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
from rankscope._launchers.command.plan import CLAIMED_VARIABLE, COMMAND_VARIABLE, ROOT_VARIABLE
from rankscope._model import codec
from rankscope._probes import worker
from rankscope._probes.channel import notify
from rankscope._telemetry import exits, runtime

_LEADERS_KEY = "rankscope/leader"
_PATIENCE_S, _LOOK_UP_S = 3.0, 30.0


def default_store() -> Any:
    c10d = sys.modules.get("torch.distributed.distributed_c10d")
    return c10d._get_default_store() if c10d and c10d.is_initialized() else None


def store_address() -> tuple[str, int]:
    store = default_store()
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return getattr(store, "host", ""), getattr(store, "port", 0)


class Candidate:
    """Its forks inherit it, and each of them starts out as a mere helper."""

    def __init__(self, assigned: Assignment, is_watch: bool = False) -> None:
        self._address, self._watched_pid = assigned.address, os.getpid() * is_watch
        self._pid = 0
        self._place = Place()
        self._has_joined = False
        hooks.report_to(self)

    def boot(self) -> None:
        if not is_listening(self._address):  # As on another host, or in a job that was submitted.
            self.leave()
            return
        worker.prepare(self._address)
        hooks.observe_torch()
        place, (pid, above) = launch.place(), json.loads(os.environ.get(CLAIMED_VARIABLE, "[0,[]]"))
        if any(word.startswith("from multiprocessing.") for word in sys.orig_argv):
            return
        if place != Place(*above):
            self.claim("given", place)
        elif pid in (0, os.getpid()):
            self.claim("first", place)

    @property
    def _is_watch(self) -> bool:
        return self._watched_pid == os.getpid()

    def on_optimizer(self) -> None:
        is_known = self._pid == os.getpid()
        if not (is_known and identity.process_kind() == "worker"):
            place = self._place if is_known else launch.place()
            self.claim("trains", Place(0, 0, 0, 1) if place == Place() else place)

    def on_joining(self, world_size: int, rank: int, init_method: str | None) -> None:
        from urllib.parse import parse_qsl, urlsplit

        url, found = urlsplit(init_method or ""), launch.place()
        stated = dict(parse_qsl(url.query))
        local_rank = self._place.local_rank if self._pid == os.getpid() else None
        place = Place(
            rank if rank >= 0 else int(stated["rank"]) if "rank" in stated else found.rank,
            found.local_rank if local_rank is None else local_rank,
            None,
            world_size if world_size > 0 else int(stated.get("world_size", found.world_size or 0)),
        )
        if place.rank is not None and place.world_size:
            self.claim("joined", place, master=url.netloc + url.path)

    def on_joined(self, group: Any) -> None:
        self.claim("joined", Place(group.rank(), self._place.local_rank, None, group.size()))
        if self._pid == os.getpid() and self._address:
            self._ask({"notice": "formed", "store": store_address()})

    def claim(self, kind: str, place: Place, spawned: int | None = None, master: str = "") -> None:
        """Once a process has joined a group, its own children are no ranks of this job."""
        if self._has_joined or not (self._address and (assigned := identity.assignment())):
            return
        is_new, self._pid, self._place = self._pid != os.getpid(), os.getpid(), place
        self._has_joined = kind == "joined"
        if self._has_joined:
            remove_boot_variables()
        else:
            os.environ[CLAIMED_VARIABLE] = json.dumps([self._pid, launch.place()])
        os.environ[ASSIGNMENT_VARIABLE] = json.dumps(assigned._replace(place=place))
        message: dict[str, Any] = {"notice": "claim", "kind": kind, "place": place}
        message |= {"spawned": spawned, "master": master or launch.master()}
        is_command = self._is_watch or os.environ.get(COMMAND_VARIABLE) == str(os.getppid())
        if is_new and not is_command:
            message["streams"] = [inode(1), inode(2)]
        if is_new and (self._is_watch or not is_command):
            message["status_file"] = exit_status.leave_at_exit()
        if is_new:
            worker.attach(self._address, self._pid, lambda told: self._take(codec.to_plain(told)))
        # The command starts ahead of the supervisor, and must not wait for it.
        self._ask(message, 0 if is_command and kind in ("first", "given") else _PATIENCE_S)
        if kind in ("trains", "joined"):
            self.start_telemetry()

    def start_telemetry(self) -> None:
        identity.become("worker")
        if not runtime.settled():
            runtime.start_for_job()
        elif pipeline := runtime.started():
            pipeline.find_place()

    def _ask(self, message: dict[str, Any], patience: float = _PATIENCE_S) -> dict[str, Any]:
        reply, passed = notify(self._address, message | {"key": os.getpid()}, patience)
        for number, descriptor in zip(reply.get("streams", ()), passed, strict=False):
            os.dup2(descriptor, number)
        for descriptor in passed:
            os.close(descriptor)
        self._take(reply)
        return reply

    def _take(self, message: dict[str, Any]) -> None:
        """On any thread."""
        if variables := message.get("variables"):
            assigned = Assignment(*json.loads(variables[ASSIGNMENT_VARIABLE]))
            if self._is_watch:  # Its supervisor ends first, so it ships its journal itself.
                assigned = assigned._replace(collector_id="")
            os.environ[ASSIGNMENT_VARIABLE] = json.dumps(assigned)
            os.environ["TRACEPARENT"] = variables["TRACEPARENT"]
            identity.become("worker")
            if pipeline := runtime.started():
                pipeline.find_place()
        if "job" in message and (known := identity.assignment()):
            job_id, attempt = message["job"]
            known = known._replace(job_id=job_id, attempt=attempt, place=Place())
            os.environ[ASSIGNMENT_VARIABLE] = json.dumps(known)
            if pipeline := runtime.started():
                pipeline.find_place()
        if "publish" in message and (store := default_store()) is not None:
            store.set(_LEADERS_KEY, message["publish"])
        if "look_up" in message:
            start_thread("look-up", self._look_up_leader)

    def _look_up_leader(self) -> None:
        found, pause, deadline = None, 0.01, time.monotonic() + _LOOK_UP_S
        with suppress(RuntimeError, ValueError):  # The group, or its store, is gone.
            while found is None and time.monotonic() < deadline:
                if (store := default_store()) is None or exits.is_exiting():
                    break
                found = store.get(_LEADERS_KEY).decode() if store.check([_LEADERS_KEY]) else None
                del store
                time.sleep(0 if found else (pause := min(pause * 2, 2.0)))
        notify(self._address, {"notice": "leader", "key": os.getpid(), "found": found}, 0)

    def on_child_collected(self, result: tuple[int, int]) -> None:
        """Only its parent learns how a process ended."""
        pid, status = result
        if pid and self._address and (os.WIFEXITED(status) or os.WIFSIGNALED(status)):
            code = os.waitstatus_to_exitcode(status)
            notify(self._address, {"notice": "exit", "key": pid, "code": code}, 0)

    def become_agent(self) -> None:
        """torchrun's agent knows its workers, its restarts and its peers, so it supervises."""
        if self._has_joined or not (self._address and (assigned := identity.assignment())):
            return
        root = os.environ.get(ROOT_VARIABLE)
        if worker.current:
            worker.current.detach()
        with Guard("flushing"):
            runtime.shutdown()
        reply = self._ask({"notice": "agent", "streams": [inode(1), inode(2)]})
        self.leave()
        process.proposed_job_id = reply.get("job_id")
        if root and os.environ.get("RANKSCOPE_DIR") in (None, assigned.directory):
            os.environ["RANKSCOPE_DIR"] = root
        from rankscope._launchers.torchrun.launcher import observe_all_agents

        observe_all_agents()

    def leave(self) -> None:
        self._address = ""
        remove_boot_variables()
        for name in (ASSIGNMENT_VARIABLE, CLAIMED_VARIABLE, ROOT_VARIABLE):
            os.environ.pop(name, None)

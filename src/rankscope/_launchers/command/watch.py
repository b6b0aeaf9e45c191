"""`watch()`: a worker starts its own supervisor, where `rankscope exec` cannot be used."""

import dis
import os
import select
import socket
import sys
import threading
import zlib
from contextlib import AbstractContextManager, nullcontext, suppress
from types import TracebackType
from typing import Any

from rankscope._base import settings
from rankscope._base.errors import Guard
from rankscope._base.interpreter import stacks
from rankscope._base.job import identity, launch
from rankscope._base.job.launch import Place
from rankscope._base.state import process
from rankscope._base.system.descriptors import inode, move_aside
from rankscope._base.system.helpers import address_of, is_listening, listen
from rankscope._base.system.threads import start_thread
from rankscope._launchers import boot_variables
from rankscope._launchers.command import plan
from rankscope._launchers.command.client import SupervisorClient, store_address
from rankscope._launchers.command.hooks import observe_torch
from rankscope._model.command import Inode, ProcessExited, Stage
from rankscope._model.command_parent import Plan
from rankscope._probes import worker
from rankscope._probes.channel import send_request
from rankscope._telemetry import runtime

_START_S, _LAST_WAIT_S = 10.0, 6.0


def watch(
    *, role: str | None = None, rank: int | None = None, world_size: int | None = None
) -> AbstractContextManager[None]:
    """Observe this process as `rankscope exec` would. If it already is, this does nothing.

    Call it from the thread that trains. The watch ends with that thread or the process, or,
    if the result is used in a `with` statement, with that block.

    `role` says what the process does in a job that has several kinds. Workers of one role that
    form no process group, such as Ray's actors, give `rank` and `world_size` to be compared.
    """
    if (rank, world_size) != (None, None) and not (role and rank in range(world_size or 0)):
        raise ValueError(
            f"watch() needs a role, and a rank from 0 to below world_size, but got role={role!r}, "
            f"rank={rank!r} and world_size={world_size!r}"
        )
    with Guard("watching this worker"):
        assigned = identity.assignment()
        if not (settings.sdk_disabled() or (assigned and is_listening(assigned.address))):
            return _watch_as(role, Place(rank, 0, None, world_size) if world_size else None)
        if role:
            os.environ["RANKSCOPE_ROLE"] = role
    return nullcontext()


def _watch_as(role: str | None, place: Place | None) -> "WorkerWatch":
    if role:
        os.environ["RANKSCOPE_ROLE"] = role
    if not launch.scheduler_id() and (job := _ray_job()):
        os.environ[launch.OUTER_JOB_VARIABLE] = job
    if place:  # They meet in the journal's folder, under a name that stands in for an address.
        return WorkerWatch(place, f"{launch.given_job_id() or launch.scheduler_id()}:{role}")
    if launch.role() and _place() == Place():
        return WorkerWatch(Place(0, 0, 0, 1))
    return WorkerWatch()


def _ray_job() -> str | None:
    """Ray numbers its jobs from 1 in each cluster, so the cluster is a part of the id."""
    ray = sys.modules.get("ray")
    if not (ray and ray.is_initialized()):
        return None
    context = ray.get_runtime_context()
    cluster = f"{context.gcs_address} {getattr(context, 'get_session_name', str)()}"
    return f"ray-{zlib.crc32(cluster.encode()):08x}-{context.get_job_id()}"


def _default_group() -> Any:
    c10d = sys.modules.get("torch.distributed.distributed_c10d")
    return c10d._world.default_pg if c10d else None


def _place() -> Place:
    place, index = launch.place(), launch.spawn_index()
    if (group := _default_group()) is not None:
        return place._replace(rank=group.rank(), world_size=group.size())
    return place if index is None or "RANK" in os.environ else Place(local_rank=index)


def _wait_for_message(link: socket.socket, timeout: float) -> bool:
    poller = select.poll()
    poller.register(link, select.POLLIN)
    return bool(poller.poll(timeout * 1000) and link.recv(16))


class WorkerWatch(AbstractContextManager[None]):
    def __init__(self, own_place: Place | None = None, own_master: str = "") -> None:
        """The arguments are for a rank of a world that the launcher does not know of."""
        if own_place:
            os.environ[launch.OWN_WORLD_VARIABLE] = "1"
        place, thread = own_place or _place(), threading.current_thread()
        planned = plan.make(sys.orig_argv, identity.script_name(sys.argv[0]), place)
        host, port = store_address()
        master = own_master or (f"{host}:{port}" if host else planned.master)
        planned = planned._replace(pid=os.getpid(), is_watch=True, master=master)
        planned = planned._replace(is_one_rank=launch.spawn_index() is not None)
        planned = planned._replace(raylet=os.getppid() if launch.role() and _ray_job() else 0)
        self._pid, self._ending = os.getpid(), threading.Lock()
        self._outermost = [*stacks.walk(sys._getframe())][-1]
        self._consoles: dict[int, tuple[int, Inode]] = {}
        """For each redirected stream: a copy of the original, and the inode of our pipe."""
        with listen() as listener:
            self._address = address_of(listener)
            self._link = self._start_supervisor(planned, listener)
            variables = plan.variables(planned, listener, "")
        # Observe its subprocesses too, since rank 0 starts the other ranks under Lightning.
        variables |= boot_variables(os.environ) | {plan.COMMAND_VARIABLE: "0"}
        self._before = {name: os.environ.get(name) for name in variables}
        os.environ.update(variables)
        if thread is not threading.main_thread():
            process.training_thread = thread.ident
        assigned = identity.assignment()
        assert assigned
        process.on_exit.append(self._on_exit)  # Hooks run in reverse, so the worker's is first.
        client = self._client = SupervisorClient(assigned, WorkerWatch, is_watch=True)
        worker.prepare(self._address)
        client.register(Stage.NUMBERED, place)
        identity.become("worker")
        runtime.apply(runtime.options())
        observe_torch()
        if not own_place and (group := _default_group()) is not None:
            client.on_joined(group)
        if process.training_thread:
            start_thread("watch", lambda: self._end_with(thread))

    def _start_supervisor(self, planned: Plan, listener: socket.socket) -> socket.socket:
        pipes = plan.open_pipes()
        try:
            started, link = plan.start_supervisor(planned, listener, pipes)
            if not _wait_for_message(link, _START_S):
                link.close()
                raise OSError("its supervisor did not start")
            started.wait()
            for pipe in pipes.values():
                assert pipe.console
                self._consoles[pipe.console] = (move_aside(os.dup(pipe.console)), pipe.inode)
                os.dup2(pipe.writer, pipe.console)
        finally:
            for pipe in pipes.values():
                pipe.close()
        return socket.socket(fileno=move_aside(link.detach()))

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        with Guard("ending the watch"):
            self._end(error)

    def _end_with(self, thread: threading.Thread) -> None:
        with Guard("ending the watch"):
            thread.join()
            self._end(None)

    def _on_exit(self, fatal_signal: int | None) -> None:
        if fatal_signal is None and not self._ends_in_unseen_exit():
            self._end(None)

    def _ends_in_unseen_exit(self) -> bool:
        """Detect a `raise SystemExit`, whose status only the supervisor sees, once we exit."""
        script = self._outermost
        has_returned = "RETURN" in dis.opname[script.f_code.co_code[script.f_lasti]]
        assert worker.current
        is_known = worker.current.has_named_status or process.exit_status is not None
        return process.training_thread is None and not (has_returned or is_known)

    def _end(self, error: BaseException | None) -> None:
        if os.getpid() != self._pid or not self._ending.acquire(blocking=False):
            return
        watched = worker.current
        assert watched
        watched.end(error)
        for stream in (sys.stdout, sys.stderr):
            with suppress(AttributeError, OSError, ValueError):
                stream.flush()
        for number, (console, ours) in self._consoles.items():
            if inode(number) == ours:
                os.dup2(console, number)
            os.close(console)
        send_request(self._address, ProcessExited(self._pid, watched.exit_status()), 0)
        watched.detach()
        runtime.flush()  # Whoever started the process may be about to kill it.
        # Wait for the supervisor, because a scheduler kills the processes that outlive a task.
        with self._link, suppress(OSError):
            _wait_for_message(self._link, _LAST_WAIT_S)
        process.training_thread = None
        self._client.leave()
        for name, value in self._before.items():
            os.environ.pop(name, None) if value is None else os.environ.update({name: value})

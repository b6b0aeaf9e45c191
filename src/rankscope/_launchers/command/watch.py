"""`watch()`: a worker that no wrapper could start gets itself a supervisor."""

import os
import select
import socket
import sys
import threading
from contextlib import AbstractContextManager, nullcontext, suppress
from types import TracebackType

from rankscope._base import identity, launch, settings
from rankscope._base.descriptors import inode, move_aside
from rankscope._base.errors import Guard
from rankscope._base.helpers import address_of, listen
from rankscope._base.launch import Place
from rankscope._base.state import process
from rankscope._base.threads import start_thread
from rankscope._launchers.command import plan
from rankscope._launchers.command.candidate import Candidate, default_store, store_address
from rankscope._launchers.command.plan import Plan
from rankscope._probes import worker
from rankscope._probes.channel import notify
from rankscope._telemetry import runtime

_START_S, _LAST_WAIT_S = 10.0, 6.0


def watch() -> AbstractContextManager[None]:
    """Observe this process as `rankscope exec` would. Where it is observed, this does nothing.

    Call it from the thread that trains. The watch ends with that thread or the process, or,
    if the result is used in a `with` statement, with that block.
    """
    if not (identity.assignment() or settings.sdk_disabled()):
        with Guard("watching this worker"):
            return _Watch()
    return nullcontext()


def _place() -> Place:
    place = launch.place()
    if default_store() is None:
        return place if launch.spawn_index() is None or "RANK" in os.environ else Place()
    group = sys.modules["torch.distributed.distributed_c10d"]._world.default_pg
    return place._replace(rank=group.rank(), world_size=group.size())


class _Watch(AbstractContextManager[None]):
    def __init__(self) -> None:
        place, thread = _place(), threading.current_thread()
        planned = Plan.make(sys.orig_argv, identity.script_name(sys.argv[0]), place)
        host, port = store_address()
        master = f"{host}:{port}" if host else planned.master
        planned = planned._replace(pid=os.getpid(), is_watch=True, master=master)
        self._pid, self._ending = os.getpid(), threading.Lock()
        self._consoles: dict[int, tuple[int, tuple[int, ...]]] = {}
        with listen() as listener:
            self._address = address_of(listener)
            self._link = self._start_supervisor(planned, listener)
            variables = planned.variables(listener, "")
        self._before = {name: os.environ.get(name) for name in variables}
        os.environ.update(variables)
        if thread is not threading.main_thread():
            process.training_thread = thread.ident
        assigned = identity.assignment()
        assert assigned
        process.on_exit.append(self._on_exit)  # It runs after the worker's, which is added later.
        candidate = Candidate(assigned, is_watch=True)
        worker.prepare(self._address)
        candidate.claim("given", place)
        identity.become("worker")
        runtime.apply(runtime.options())
        candidate.observe_groups()
        if default_store() is not None:
            candidate.on_joined()
        if process.training_thread:
            start_thread("watch", lambda: self._end_with(thread))

    def _start_supervisor(self, planned: Plan, listener: socket.socket) -> socket.socket:
        pipes = plan.open_pipes()
        try:
            started, link = plan.start_supervisor(planned, listener, pipes)
            if not (select.select([link], [], [], _START_S)[0] and link.recv(16)):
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
        if fatal_signal is None:
            self._end(None)

    def _end(self, error: BaseException | None) -> None:
        if os.getpid() != self._pid or not self._ending.acquire(blocking=False):
            return
        watched = process.worker
        watched.end(error)
        for stream in (sys.stdout, sys.stderr):
            with suppress(AttributeError, OSError, ValueError):
                stream.flush()
        for number, (console, ours) in self._consoles.items():
            if inode(number) == ours:
                os.dup2(console, number)
            os.close(console)
        notify(
            self._address, {"notice": "exit", "key": self._pid, "code": watched.exit_status()}, 0
        )
        watched.detach()
        runtime.flush()  # Whoever started the process may be about to kill it.
        with self._link:  # A scheduler clears away what a task leaves behind.
            poller = select.poll()
            poller.register(self._link, select.POLLIN)
            poller.poll(_LAST_WAIT_S * 1000)
        process.training_thread = None
        for name, value in self._before.items():
            os.environ.pop(name, None) if value is None else os.environ.update({name: value})

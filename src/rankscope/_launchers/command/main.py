"""The supervisor process of `rankscope exec` and `watch()`. This file is run as a script.

It has its own session, so that it survives whatever kills the command, and can report that.
"""

import os
import signal
import socket
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue
from re import Pattern

from rankscope._base import names, settings
from rankscope._base.errors import Guard
from rankscope._base.job import identity
from rankscope._base.masking import secrets
from rankscope._base.system.threads import Deadline, start_thread
from rankscope._launchers.command.controller import CommandController
from rankscope._launchers.command.peers import Peers
from rankscope._launchers.command.process_table import ProcessTable
from rankscope._launchers.command.ranks import TrackedProcess
from rankscope._model import codec, command_parent
from rankscope._model.command import (
    AgentStarted,
    GroupFormed,
    LeaderLookedUp,
    ProcessExited,
    Register,
    Stage,
    SupervisorReply,
    WorldLeft,
)
from rankscope._model.command_parent import ParentEvent, Plan, SupervisorArguments
from rankscope._supervisor.job import Job
from rankscope._supervisor.output.pipes import CONSOLES, Pipe
from rankscope._supervisor.output.streams import Streams
from rankscope._supervisor.workers.processes import Processes
from rankscope._supervisor.workers.status_server import IncomingRequest, StatusServer, send_message
from rankscope._telemetry import runtime

_PAUSE_S, _SHORT_PAUSE_S = 0.25, 0.02
# The export of output waits at most this long for the tasks to agree on the job's id.
_JOB_ID_S = 30.0
# If ranks outlive the command by this long, the parent may exit. We go on watching them.
_ORPHANS_S = 3.0
_RAY_STOPS_S = 3.0

_Event = IncomingRequest | ParentEvent | None
"""None only wakes the main loop."""


class CommandSupervisor:
    def __init__(self, plan: Plan, link: socket.socket, listener: socket.socket) -> None:
        self._plan, self._link = plan, link
        self._events: SimpleQueue[_Event] = SimpleQueue()
        self._server = StatusServer(_add_patterns, listener, on_event=self._events.put)
        self._streams = Streams(self._server, None)
        self._command_ended_at: float | None = None

    def start_relay(self, pipes: dict[str, Pipe]) -> None:
        source = self._server.inbox(self._plan.pid).output
        if pipes:
            self._streams.relay({(source, name): pipe for name, pipe in pipes.items()})
        try:
            self._link.send(command_parent.READY)
        except OSError:
            if self._plan.is_watch:  # The worker gave up waiting for us, and runs unobserved.
                sys.exit()

    def _open_job(self) -> Job | None:
        plan = self._plan
        identity.become("agent")
        secrets.learn(secrets.in_arguments(plan.command))
        pipeline = runtime.apply(settings.Options(directory=plan.journal, handle_signals=False))
        if pipeline is None:
            return None
        known = {names.JOB_ID: plan.job_id}
        if not identity.service_named_in_environment():
            known[names.SERVICE_NAME] = plan.service_name
        pipeline.describe_process(known)
        shown = plan.report_on if os.path.isdir(plan.journal) else ""
        return Job.on(pipeline, plan.command, plan.journal, shown)

    def _read_workers(self) -> None:
        while True:
            self._server.wait(1.0)
            self._server.poll()

    def _read_parent(self) -> None:
        with suppress(OSError):
            while data := self._link.recv(256):
                self._events.put(codec.from_json(ParentEvent, data))
        if not self._plan.is_watch:  # The parent is gone. The kernel then kills the command.
            self._events.put(ParentEvent("exit", -signal.SIGKILL))

    def run(self) -> None:
        if (job := self._open_job()) is None:
            return
        plan, began = self._plan, time.monotonic()
        table, peers = ProcessTable(self._server), Peers(plan)
        shared, hang_timeout = (self._server, self._streams), settings.hang_timeout()
        controller = CommandController(plan, job, table, peers, shared, hang_timeout)
        controller.register(Register(plan.pid, Stage.STARTED, plan.place), plan.pid, began)
        command, self._command_handle = table.tracked[plan.pid], table.handles[plan.pid]
        start_thread("workers", self._read_workers)
        start_thread("parent", self._read_parent)
        pause = 0.0
        while not controller.is_done:
            with Guard("watching the command"):
                replies = self._handle_events(controller, pause)
                now = time.monotonic()
                expects_exit = table.find_exits(now)
                if plan.raylet and command.has_failed and self._command_ended_at is None:
                    command.code = 0 if self._was_ended_by_ray(table, command) else command.code
                # No parent reports a watched worker's exit. It is also dropped if its attempt ends.
                if plan.is_watch and (command.has_ended or plan.pid not in table.tracked):
                    self._note_command_exit(controller, 1 if command.code is None else command.code)
                pause = _SHORT_PAUSE_S if expects_exit or not peers.knows_job_id else _PAUSE_S
                try:
                    controller.step(now)
                finally:
                    for send_reply in replies:
                        send_reply()
                if peers.knows_job_id or now - began > _JOB_ID_S:
                    self._streams.exporter = job.exporter
                if self._command_ended_at and now - self._command_ended_at > _ORPHANS_S:
                    self._tell_parent(command_parent.STOP_WAITING)
        shown = self._streams.finish()
        Deadline(2.0, lambda: self._streams.progress).wait(shown)
        with Guard("recording the end of the job"):
            controller.finish(time.monotonic())
        Deadline(float("inf")).wait(shown)
        self._server.close()

    def _was_ended_by_ray(self, table: ProcessTable, actor: TrackedProcess) -> bool:
        """Ray ends an actor that it no longer needs with status 1, and kills all as it stops."""
        if table.has_raised(actor) or (actor.code or 0) > 1:
            return False
        raylet = Processes(self._plan.raylet)
        return actor.code == 1 or Deadline(_RAY_STOPS_S).wait(lambda: not raylet.is_running())

    def _tell_parent(self, message: bytes) -> None:
        with suppress(OSError):
            self._link.send(message, socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)

    def _note_command_exit(self, controller: CommandController, code: int) -> None:
        if self._command_ended_at is not None:
            return
        if self._command_handle.true_exit_code(code) != code:
            code = -signal.SIGTERM
            self._tell_parent(command_parent.DIED_OF_SIGTERM)
        self._command_ended_at = time.monotonic()
        controller.note_command_exit(code)

    def _handle_events(
        self, controller: CommandController, pause: float
    ) -> list[Callable[[], None]]:
        """Return functions that send the replies. They wait for the step, which assigns ranks."""
        events: list[_Event] = []
        with suppress(Empty):
            events.append(self._events.get(timeout=pause))
            self._server.poll()
            while True:
                events.append(self._events.get_nowait())
        # Requests come first, since they were sent before the command's exit.
        requests = [each for each in events if isinstance(each, IncomingRequest)]
        replies = [self._handle_request(controller, each) for each in requests]
        for kind, number in (each for each in events if isinstance(each, ParentEvent)):
            if kind == "signal":
                controller.note_signal(number, time.monotonic())
            else:
                self._note_command_exit(controller, number)
        return replies

    def _handle_request(
        self, controller: CommandController, incoming: IncomingRequest
    ) -> Callable[[], None]:
        request, order, job_id, is_ours = incoming.request, None, None, True
        descriptors: dict[int, int] = {}
        pipes: list[Pipe] = []
        match request:
            case Register():
                is_ours = controller.register(request, incoming.pid, time.monotonic())
                source = self._server.inbox(request.key).output
                for number, inode in enumerate(request.streams if is_ours else (), start=1):
                    if pipe := self._streams.add_beside(inode, source):
                        descriptors[number] = pipe.writer
                        pipes.append(pipe)
            case ProcessExited():
                controller.table.note_exit(request.key, request.code)
            case GroupFormed():
                order = controller.note_group_formed(request, time.monotonic())
            case LeaderLookedUp():
                controller.peers.note_leader(request.address)
            case AgentStarted() | WorldLeft():
                if isinstance(request, AgentStarted):
                    job_id = controller.hand_over_to_agent(request.key)
                else:
                    controller.hand_over_to_own_watch(request.key)
                # The process gets the real console back, so that no line is exported twice.
                for number, inode in enumerate(request.streams, start=1):
                    if console := self._streams.console_behind(inode):
                        descriptors[number] = console
                Deadline(1.0).wait(self._streams.sync())

        def send_reply() -> None:
            with incoming.line as line:
                orders = [each for each in (controller.assignment_for(request.key), order) if each]
                reply = SupervisorReply(orders, list(descriptors), job_id, not is_ours)
                send_message(line, reply, list(descriptors.values()))
            for each in pipes:
                each.close_writer()

        return send_reply


def _add_patterns(patterns: Sequence[Pattern[str]]) -> None:
    if pipeline := runtime.started():
        pipeline.masker.add_patterns(patterns)


def main(descriptor: int) -> socket.socket:
    with open(descriptor) as file:
        file.seek(0)
        given = codec.from_json(SupervisorArguments, file.read())
    # A watched worker must not have us as a child: `os.wait` would find us, and Ray would kill us.
    if given.plan.is_watch and os.fork():
        os._exit(0)
    link = socket.socket(fileno=given.link)
    supervisor = CommandSupervisor(given.plan, link, socket.socket(fileno=given.listener))
    supervisor.start_relay({name: Pipe(CONSOLES[name], ends) for name, ends in given.pipes.items()})
    supervisor.run()
    return link


if __name__ == "__main__":
    # The parent waits until this socket closes, so keep it open through the flush at exit.
    link_to_parent = main(int(sys.argv[1]))

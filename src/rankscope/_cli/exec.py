"""`rankscope exec`: observe any command. The command starts before anything slow is loaded."""

import os
import signal
import socket
import subprocess
from contextlib import suppress

from rankscope._base import settings
from rankscope._base.console import say
from rankscope._base.errors import describe
from rankscope._base.job import identity, launch
from rankscope._base.system.helpers import is_listening, listen
from rankscope._export.destinations import KNOWN
from rankscope._export.otlp import targets
from rankscope._launchers import boot_variables
from rankscope._launchers.command import parent, plan
from rankscope._model.command_parent import Plan
from rankscope._supervisor.output.pipes import Pipe


def _service_name(command: list[str]) -> str:
    scripts = (word for word in command if word.endswith(".py") and " " not in word)
    module = command[command.index("-m") + 1 :][:1] if "-m" in command else []
    return identity.script_name(next(scripts, None) or (module or command)[0])


def _run_unobserved(command: list[str]) -> int:
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and that is inherited.
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execv("/bin/sh", ["sh", "-c", 'exec "$@"', "rankscope", *command])
    except OSError as error:
        return parent.cannot_start(command[0], error)


def main(command: list[str]) -> int:
    assigned = identity.assignment()
    if settings.sdk_disabled() or (assigned and is_listening(assigned.address)):
        return _run_unobserved(command)
    os.environ.pop(identity.ASSIGNMENT_VARIABLE, None)  # A batch job may inherit a stale one.
    spare = _fill_closed_streams()
    try:
        place = launch.place()
        planned = plan.make(command, _service_name(command), place)
        listener, pipes = listen(), plan.open_pipes()
        collector_id = targets.collector_id(settings.resolve(settings.Options(), KNOWN))
    except OSError as error:
        say(f"cannot observe this command ({describe(error)}); it runs all the same")
        return _run_unobserved(command)
    os.environ[launch.OUTER_JOB_VARIABLE] = planned.job_id
    variables = plan.variables(planned, listener, collector_id) | boot_variables(os.environ)
    variables |= {
        plan.COMMAND_VARIABLE: str(os.getpid()),
        plan.ROOT_VARIABLE: os.path.abspath(planned.report_on),
    }
    streams = {name: os.dup(pipe.writer) for name, pipe in pipes.items()}  # A fork closes a `Pipe`.
    try:
        running = parent.Command(command, variables, streams)
    except OSError as error:
        return parent.cannot_start(command[0], error)
    for descriptor in streams.values():
        os.close(descriptor)
    for descriptor in spare:
        os.set_inheritable(descriptor, True)
    link = _hand_over(planned._replace(pid=running.pid), listener, pipes)
    code = running.wait(link)
    if link:
        code = parent.wait_for_supervisor(link, code)
    return parent.leave_as(code)


def _fill_closed_streams() -> list[int]:
    """Open /dev/null on closed standard streams, so that no file of ours gets their numbers.

    They are not inherited, so the command still finds them closed.
    """
    filled = []
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        filled.append(descriptor)
    os.close(descriptor)
    return filled


def _hand_over(
    planned: Plan, listener: socket.socket, pipes: dict[str, Pipe]
) -> socket.socket | None:
    link = None
    with suppress(OSError), listener:
        _, line = plan.start_supervisor(planned, listener, pipes)
        link = line if line.recv(16) else None
    if link is None:
        say("the supervisor could not start; the command runs unobserved")
    for pipe in pipes.values():
        if link is None:
            subprocess.Popen(["cat"], stdin=pipe.reader, stdout=pipe.console)
        pipe.close()
    return link

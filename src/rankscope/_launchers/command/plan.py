"""Planning and starting the supervisor process of `rankscope exec` or `watch()`."""

import json
import os
import socket
import subprocess
from collections.abc import Mapping, Sequence

from rankscope._base.job import launch
from rankscope._base.job.identity import ASSIGNMENT_VARIABLE, Assignment
from rankscope._base.system.helpers import address_of, start_helper
from rankscope._export.journal.layout import DEFAULT_ROOT, new_run_directory, unique_label
from rankscope._model.command_parent import Ancestor, Plan, SupervisorArguments, Task
from rankscope._supervisor.output.pipes import CONSOLES, Pipe

# The pid of the command's parent. While it is set, our `sitecustomize` stays on PYTHONPATH.
COMMAND_VARIABLE = "_RANKSCOPE_COMMAND"
# An `Ancestor`, in JSON.
ANCESTOR_VARIABLE = "_RANKSCOPE_ANCESTOR"
# The folder that holds the job's journals, for a torchrun agent under the command.
ROOT_VARIABLE = "_RANKSCOPE_ROOT"
# The role that `rankscope exec` itself was given.
OUTER_ROLE_VARIABLE = "_RANKSCOPE_OUTER_ROLE"

_SUPERVISOR = os.path.join(os.path.dirname(__file__), "main.py")


def make(command: Sequence[str], service_name: str, place: launch.Place) -> Plan:
    rank, size = place.rank, place.world_size or 1
    task = Task(rank, size) if rank is not None and 0 <= rank < size else Task()
    root = os.path.expanduser(os.environ.get("RANKSCOPE_DIR", ""))
    journal = os.path.join(root, unique_label()) if root else new_run_directory()
    return Plan(
        command=list(command),
        service_name=service_name,
        job_id=(task.total > 1 and launch.launchers_job_id()) or launch.new_job_id(),
        task=task,
        place=place,
        master=launch.master(),
        root=root or DEFAULT_ROOT,
        report_on=root or (DEFAULT_ROOT if task.total > 1 else journal),
        journal=os.path.abspath(journal),
    )


def variables(plan: Plan, listener: socket.socket, collector_id: str) -> dict[str, str]:
    """Return the variables by which the observed processes find their supervisor."""
    assignment = Assignment(
        job_id=plan.job_id,
        attempt=0,
        service_name=plan.service_name,
        directory=plan.journal,
        collector_id=collector_id,
        span_quota=0,
        address=address_of(listener),
        local_rank=None,
    )
    return {
        ASSIGNMENT_VARIABLE: json.dumps(assignment),
        ANCESTOR_VARIABLE: json.dumps(Ancestor(0, plan.place)),
        OUTER_ROLE_VARIABLE: launch.role(),
        "RANKSCOPE_DIR": plan.journal,
        # Its real value comes later. It is added here, since adding a variable is not thread-safe.
        "TRACEPARENT": os.environ.get("TRACEPARENT", ""),
    }


def open_pipes() -> dict[str, Pipe]:
    """Open a pipe for standard output and for standard error, except for one that is closed."""
    return {name: Pipe(number) for name, number in CONSOLES.items() if _is_open(number)}


def _is_open(descriptor: int) -> bool:
    try:
        return os.get_inheritable(descriptor)
    except OSError:
        return False


def start_supervisor(
    plan: Plan, listener: socket.socket, pipes: Mapping[str, Pipe]
) -> tuple["subprocess.Popen[bytes]", socket.socket]:
    """Return the process, and the socket for the messages in `_model.command_parent`."""
    link, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    ends = {name: (pipe.reader, pipe.writer) for name, pipe in pipes.items()}
    passed = [theirs.fileno(), listener.fileno(), *(end for pair in ends.values() for end in pair)]
    # The plan goes in a file. On the command line, `pkill -f train.py` would match the supervisor.
    with theirs, open(os.memfd_create("plan"), "w") as file:
        json.dump(SupervisorArguments(plan, theirs.fileno(), listener.fileno(), ends), file)
        file.flush()
        arguments = [_SUPERVISOR, str(file.fileno())]
        return start_helper(arguments, [file.fileno(), *passed], keep_console=True), link

"""Starting the process that supervises a command, or one worker that has called `watch()`."""

import json
import os
import socket
import subprocess
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rankscope._base.job import launch
from rankscope._base.job.identity import ASSIGNMENT_VARIABLE, Assignment
from rankscope._base.system.helpers import address_of, start_helper
from rankscope._export.journal.layout import DEFAULT_ROOT, new_run_directory, unique_label
from rankscope._supervisor.output.pipes import CONSOLES, Pipe

# The id of the command's parent. The Pythons under it go on starting ours, even one without us.
COMMAND_VARIABLE = "_RANKSCOPE_COMMAND"
# The nearest process above that has spoken up, and the place that its variables gave it.
CLAIMED_VARIABLE = "_RANKSCOPE_CLAIMED"
# RANKSCOPE_DIR as the user meant it, for a torchrun agent under the command.
ROOT_VARIABLE = "_RANKSCOPE_ROOT"

# To the command's parent: the supervisor has killed the command in place of a SIGTERM.
DIED_OF_SIGTERM = b"sigterm"

_SUPERVISOR = os.path.join(os.path.dirname(__file__), "main.py")


class Plan(NamedTuple):
    command: Sequence[str]
    service_name: str
    job_id: str
    """Until the tasks have agreed on one."""
    task: Sequence[int]
    """This one's number, and how many the scheduler has started."""
    place: Sequence[int | None]
    """As our own variables give it."""
    master: str
    root: str
    """Where tasks look for each other."""
    report_on: str
    journal: str
    pid: int = 0
    is_watch: bool = False
    is_one_rank: bool = False
    """It is one of `mp.spawn`'s processes, and the others have supervisors of their own."""

    @staticmethod
    def make(command: Sequence[str], service_name: str, place: launch.Place) -> "Plan":
        count = place.world_size or 1
        task = (place.rank, count) if place.rank is not None and 0 <= place.rank < count else (0, 1)
        root = os.path.expanduser(os.environ.get("RANKSCOPE_DIR", ""))
        journal = os.path.join(root, unique_label()) if root else new_run_directory()
        report_on = root or (DEFAULT_ROOT if task[1] > 1 else journal)
        job_id = (task[1] > 1 and launch.launchers_job_id()) or launch.new_job_id()
        folders = (root or DEFAULT_ROOT, report_on, os.path.abspath(journal))
        return Plan(command, service_name, job_id, task, place, launch.master(), *folders)

    def variables(self, listener: socket.socket, collector_id: str) -> dict[str, str]:
        assignment = Assignment(
            self.job_id,
            0,
            self.service_name,
            self.journal,
            collector_id,
            0,
            address_of(listener),
            None,
        )
        return {
            ASSIGNMENT_VARIABLE: json.dumps(assignment),
            "RANKSCOPE_DIR": self.journal,
            # It is replaced later. Adding a variable while other threads run is not safe.
            "TRACEPARENT": os.environ.get("TRACEPARENT", ""),
        }


def open_pipes() -> dict[str, Pipe]:
    """A stream that is closed stays closed."""
    return {name: Pipe(number) for name, number in CONSOLES.items() if _is_open(number)}


def _is_open(descriptor: int) -> bool:
    try:
        return os.get_inheritable(descriptor)
    except OSError:
        return False


def start_supervisor(
    plan: Plan, listener: socket.socket, pipes: Mapping[str, Pipe]
) -> tuple["subprocess.Popen[bytes]", socket.socket]:
    """On the link it says that it is ready, and later that it need not be waited for."""
    link, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    ends = {name: (pipe.reader, pipe.writer) for name, pipe in pipes.items()}
    passed = [theirs.fileno(), listener.fileno(), *(end for pair in ends.values() for end in pair)]
    # Not as arguments, where `pkill -f train.py` would find the command's.
    with theirs, open(os.memfd_create("plan"), "w") as file:
        json.dump([plan, theirs.fileno(), listener.fileno(), ends], file)
        file.flush()
        arguments = [_SUPERVISOR, str(file.fileno())]
        return start_helper(arguments, [file.fileno(), *passed], keep_console=True), link

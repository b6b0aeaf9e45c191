"""What the parent process of `rankscope exec` tells the processes that it starts.

These are named tuples, so that the parent can write them with `json` and start the command without
importing msgspec. They have the same JSON form in `codec`, which is what reads them.
"""

from typing import Literal, NamedTuple

from rankscope._base.job.launch import Place

# The supervisor's three messages to the parent.
READY = b"ready"
STOP_WAITING = b"leave"
DIED_OF_SIGTERM = b"sigterm"
"""The command could not act on a SIGTERM, so the supervisor killed it."""


class Task(NamedTuple):
    """One of the copies of a command that a scheduler has started, such as a task of `srun`."""

    number: int = 0
    total: int = 1


class Plan(NamedTuple):
    """What a supervisor is to observe: a command, or a worker that has called `watch()`."""

    command: list[str]
    service_name: str
    job_id: str
    """The id to use until the tasks have agreed on one."""
    task: Task
    place: Place
    """The rank numbers in the environment that the command inherits."""
    master: str
    """The `host:port` of the job's process group, if it is known."""
    root: str
    """The folder in which tasks look for each other."""
    report_on: str
    """The folder that the last line tells the user to pass to `rankscope report`."""
    journal: str
    pid: int = 0
    is_watch: bool = False
    is_one_rank: bool = False
    """The worker is one of `mp.spawn`'s processes, and each of those has its own supervisor."""
    raylet: int = 0
    """If the worker is a Ray actor with a role, the id of its parent."""


class SupervisorArguments(NamedTuple):
    """The plan, and the file descriptors that the supervisor inherits."""

    plan: Plan
    link: int
    listener: int
    pipes: dict[str, tuple[int, int]]
    """The reading and writing ends of the pipes for `stdout` and `stderr`."""


class ParentEvent(NamedTuple):
    """The parent got a signal to stop, or the command exited."""

    kind: Literal["signal", "exit"]
    number: int


class Ancestor(NamedTuple):
    """The nearest process above this one that has registered, and the rank in its environment.

    It is passed in a variable, so that a process can tell an inherited rank from a rank of its own.
    """

    pid: int = 0
    """0 if none has registered yet."""
    place: Place = Place()

"""The messages of `rankscope exec` and `watch()`, where no launcher says which processes are ranks.

Each Python process under the command sends a `Request` when it does something that ranks do, and
gets a `SupervisorReply`. An `Order` comes in that reply, or later on the worker's connection.
"""

from enum import IntEnum
from typing import NamedTuple

from rankscope._base.job.identity import Assignment
from rankscope._base.job.launch import Place
from rankscope._model.codec import Message, Struct
from rankscope._model.job_key import JobKey

Inode = tuple[int, ...]


class Stage(IntEnum):
    """What a process has done so far. The higher the stage, the more surely it is a rank."""

    STARTED = 0
    """It is the first Python process under the command."""
    NUMBERED = 1
    """A launcher or `mp.spawn` gave it a rank number."""
    TRAINING = 2
    """It made an optimizer."""
    JOINED = 3
    """It called `init_process_group`."""


class ExitStatusFile(NamedTuple):
    """The file in memory to which a process writes its exit status."""

    descriptor: int
    inode: Inode


# Between the supervisors of separate tasks


class LeaderHeartbeat(NamedTuple):
    """What task 0 keeps rewriting in the shared folder."""

    key: JobKey
    serial: int


class LeaderAddress(Struct):
    """How to reach task 0's store over TCP. It is on the same host as the process group's store."""

    key: JobKey
    port: int
    token: str


class StoreRequest(Struct):
    """A call to task 0's store. The answer has the texts of those keys in `get` that exist."""

    set: dict[str, str] = {}
    get: list[str] = []


# From a process to its supervisor


class ProcessMessage(Message):
    key: int
    """The id of the process, as it is in that process's own pid namespace."""


class Register(ProcessMessage):
    """The process has reached a stage, and may be a rank."""

    stage: Stage
    place: Place
    spawned: int | None = None
    """How many processes the `mp.spawn` call that started this one has started."""
    master: str = ""
    streams: list[Inode] = []
    """Its standard output and error, if it wants pipes of its own in their place."""
    status_file: ExitStatusFile | None = None
    role: str = ""


class GroupFormed(ProcessMessage):
    """`init_process_group` has made the default group."""

    store_host: str
    """Empty if the group's store is not a TCP store."""


class LeaderLookedUp(ProcessMessage):
    """The result of a `LookUpLeader`."""

    address: LeaderAddress | None


class ProcessExited(ProcessMessage):
    """Sent by the parent that collected the process, or by a worker at the end of its `watch()`."""

    code: int | None


class AgentStarted(ProcessMessage):
    """The process is a torchrun agent, and will supervise its own workers."""

    streams: list[Inode]


class WorldLeft(ProcessMessage):
    """The process belongs to another world, and will start a supervisor of its own."""

    streams: list[Inode]


Request = Register | GroupFormed | LeaderLookedUp | ProcessExited | AgentStarted | WorldLeft


# From the supervisor to a process


class RankAssigned(Message):
    """The process is a rank of the running attempt."""

    assignment: Assignment
    traceparent: str


class JobAssigned(Message):
    """The process is not a rank, but its telemetry belongs to this job and attempt."""

    job_id: str
    attempt: int


class PublishLeader(Message):
    """Write this to the process group's store, for the other tasks to find."""

    address: LeaderAddress


class LookUpLeader(Message):
    """Read task 0's address from the process group's store."""


Order = RankAssigned | JobAssigned | PublishLeader | LookUpLeader


class SupervisorReply(Struct):
    orders: list[Order] = []
    streams: list[int] = []
    """The standard streams to replace, one for each file descriptor that is sent along."""
    job_id: str | None = None
    """The id that a torchrun agent should give its job."""
    is_other_world: bool = False
    """The process was not registered, since another has its rank in a world of its own."""

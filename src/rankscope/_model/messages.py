"""What a worker and its supervisor say to each other, on a local socket.

The messages that only `rankscope exec` and `watch()` need are in `command`.
"""

import signal
from typing import Literal, NamedTuple, cast

import msgspec

from rankscope._base.records import Attributes
from rankscope._model import codec
from rankscope._model.codec import Message, Struct
from rankscope._model.command import Order, Request
from rankscope._model.evidence import Condition
from rankscope._model.parts import Parts

INTERVAL_S = 0.5
"""How often a worker sends its status."""
MAX_BYTES = 2**17
STACK_SIGNAL: int | None = signal.SIGRTMAX - 3 if hasattr(signal, "SIGRTMAX") else None
"""Makes a worker that holds the GIL write its stack. Frameworks use no signal near this one."""


class Hello(Message):
    """A worker's first message. It carries the descriptors of its stack pipe and its log spool."""


class SigtermPipe(NamedTuple):
    """The pipe in which a SIGTERM waits until the worker's flush can get the GIL."""

    descriptor: int
    inode: tuple[int, ...]


class Status(Message):
    pid: int
    progress: int = 0
    """Rises whenever a probe has seen the worker do anything."""
    moves: int = 0
    """Rises only with training: steps, collectives, sends and receives."""
    has_begun: bool = False
    """The worker has shown progress at least once, so a lack of progress can mean a hang."""
    blind: bool = False
    """A probe that sees progress has failed, so the lack of progress means nothing."""
    failed_probes: dict[str, str] = {}
    sigterm_pipe: SigtermPipe | None = None
    """Set only while SIGTERM would, without rankscope, end the process at once."""
    ended_at: float | None = None
    """When the worker's script or function returned or raised."""
    exit_status: int | None = None
    parts: Parts = msgspec.field(default_factory=Parts)


class EarlyParts(Message):
    """Parts that cannot wait for the next status, since the worker may abort before it."""

    parts: Parts


class Secrets(Message):
    """Secrets that the supervisor must mask. They are sent before the worker can print them."""

    values: list[str]
    patterns: list[tuple[str, int]]
    """Regular expressions, each with its flags."""


class DumpRequest(Message):
    """The supervisor wants the entries of the worker's flight recorder."""


class StackRequest(Message):
    """The supervisor wants the stack of the worker's training thread."""


class StackReply(Message):
    frames: list[str]


class CensusRequest(Message):
    """The supervisor has found that the worker's memory grows, and wants to know what does."""

    serial: int
    seconds: float
    in_loader: bool = False


class ProfileRequest(Message):
    request_id: str
    rank: int
    steps: int
    """0 cancels the request."""
    begin_at: float = 0.0
    """By the wall clock."""


ToSupervisor = Hello | Status | EarlyParts | Secrets | StackReply | Request
ToWorker = DumpRequest | StackRequest | CensusRequest | ProfileRequest | Order


def for_supervisor(data: bytes) -> ToSupervisor:
    return cast(ToSupervisor, codec.from_json(cast(type, ToSupervisor), data))


def for_worker(data: bytes) -> ToWorker:
    return cast(ToWorker, codec.from_json(cast(type, ToWorker), data))


class LogRecord(Struct):
    """A record of Python's `logging`. For its second and later handlers, only `text` is sent."""

    text: str = ""
    """What the handler is about to print, if it prints."""
    message: str | None = None
    time: int = 0
    level: int = 0
    fields: Attributes = {}
    stream: str = ""
    span: tuple[int, int, bool] | None = None


class StacksCall(Message):
    """From `rankscope stacks` to a supervisor."""


class ProfileCall(Message):
    """From `rankscope profile` to a supervisor, which answers with a list of `RankProfile`."""

    request_id: str
    ranks: list[int]
    steps: int
    timeout: float | None = None


Call = StacksCall | ProfileCall


def read_call(data: bytes) -> Call:
    return cast(Call, codec.from_json(cast(type, Call), data))


class RankProfile(Struct):
    rank: int
    reason: str
    """Why it has left no trace, or a shorter one."""


class RankStack(Struct):
    rank: int
    pid: int | None
    condition: Condition | Literal["unanswered"]
    frames: list[str]
    steps: int
    idle_s: float


class NodeStacks(Struct):
    """A supervisor's answer to `rankscope stacks`."""

    pid: int
    ranks: list[RankStack]

"""What the logs say of one attempt, before it is known which rank each line belongs to."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from rankscope._explain.prefixes import Node, Speaker
from rankscope._model.evidence import Stop
from rankscope._model.finding import Citation
from rankscope._model.parts.errors import Error


class Position(NamedTuple):
    """Where something was said, and how far its file had got by then."""

    citation: Citation
    text: str
    """The line without its labels."""
    order: int
    """It rises through a file, and from one file to the next."""
    counts: "Counts"
    steps_before: int
    lines_before: int

    @property
    def steps_after(self) -> int:
        return self.counts.steps - self.steps_before

    @property
    def lines_after(self) -> int:
        return self.counts.lines - self.lines_before

    def is_after(self, other: "Position | None") -> bool:
        """Lines of different files have no known order."""
        return other is not None and other.counts is self.counts and self.order > other.order


@dataclass(eq=False)
class Counts:
    """Of one attempt in one file."""

    steps: int = 0
    """Lines that show training going on."""
    lines: int = 0
    """Lines that are neither a traceback nor a launcher's."""


Fate = Literal["fatal", "unsure", "caught", "thread", "ignored"]
"""Whether an exception ended its process, as far as the traceback itself shows."""


@dataclass(eq=False)
class Raised:
    speaker: Speaker
    error: Error
    fate: Fate
    place: Position
    frame: Citation | None = None
    """The innermost line of the user's own code."""
    copies: int = 1
    """How many processes printed it, where they share one label."""
    is_launchers: bool = False
    is_joining: bool = False
    """It was raised inside `init_process_group`."""


@dataclass
class Exited:
    """A launcher's or a shell's word on how a process ended."""

    node: Node
    code: int
    place: Position
    rank: int | None = None
    local_rank: int | None = None
    task: int | None = None
    pid: int | None = None
    host: str = ""
    was_stopped: bool = False
    """Its launcher had already told it to stop."""
    must_be_last: bool = False
    """The words are so common that they count only at the very end of the output."""


@dataclass
class Watchdog:
    """What NCCL's watchdog said of one rank in one process group."""

    place: Position
    group_rank: int
    group: str | None = None
    """Empty for the default group. None if this release of torch does not say."""
    seq: int | None = None
    """The collective that timed out."""
    op: str = ""
    elements: int | None = None
    timeout_s: float = 0.0
    enqueued: int | None = None
    completed: int | None = None


class BadLoss(NamedTuple):
    value: str
    step: int | None
    place: Position


@dataclass
class AttemptLog:
    speakers: set[Speaker] = field(default_factory=set)
    raised: list[Raised] = field(default_factory=list)
    printed: dict[tuple[Speaker, str], Position] = field(default_factory=dict)
    """The latest line of each speaker that matches each signature."""
    complaints: dict[Speaker, Position] = field(default_factory=dict)
    """Each speaker's latest line that calls itself an error."""
    watchdogs: dict[Speaker, list[Watchdog]] = field(default_factory=dict)
    exits: list[Exited] = field(default_factory=list)
    stops: list[tuple[Stop, Position]] = field(default_factory=list)
    lost_hosts: dict[str, Position] = field(default_factory=dict)
    closed_pids: set[tuple[Node, int]] = field(default_factory=set)
    """The workers that torchrun sent a signal to."""
    teardown: Position | None = None
    """Where a launcher first began to stop its workers."""
    abort: Position | None = None
    """Where NCCL's watchdog first took a process down."""
    out_of_memory: Position | None = None
    """Where the kernel or the scheduler said that it had killed for memory."""
    success: Position | None = None
    bad_loss: BadLoss | None = None
    """The first of the losses that were not finite, unless a finite one followed them."""
    launchers: set[str] = field(default_factory=set)
    """Those seen that start several ranks on a node, such as `torchrun`."""
    has_summary: bool = False
    """torchrun has given up, and printed its table of failures."""
    hosts: dict[int, str] = field(default_factory=dict)
    world_size: int | None = None
    last_step: int | None = None
    started_at: float | None = None
    ended_at: float | None = None

    def add(self, other: "AttemptLog") -> None:
        """Take in another file's account of the same attempt."""
        for name, theirs in vars(other).items():
            ours = getattr(self, name)
            if isinstance(ours, list):
                ours += theirs
            elif isinstance(ours, set | dict):
                ours |= theirs
            elif ours is None or ours is False:
                setattr(self, name, theirs)
        self.ended_at = max(filter(None, (self.ended_at, other.ended_at)), default=None)

"""What the detectors are given: all that is known about an attempt at one moment."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, TypeVar, cast

import msgspec

from rankscope._model.codec import Struct, replace
from rankscope._model.finding import Finding
from rankscope._model.parts import P, Parts
from rankscope._model.parts.collectives import Collectives
from rankscope._model.parts.errors import Error, Errors
from rankscope._model.parts.progress import Numbering, StepCount
from rankscope._model.parts.stack import Stack

T = TypeVar("T")
Condition = Literal[
    "running", "unresponsive", "stopped", "exited", "silent", "unobserved", "unreported"
]
"""`unresponsive` holds the GIL or is frozen, `stopped` got SIGSTOP, and `silent` is on a node that
has gone quiet. `unobserved` has no working probes, so its lack of progress means nothing.
`unreported` left no timeout in the log, or no dump, where nearly all other ranks did."""
Ending = Literal["finished", "failed", "lost_peer", "timed_out", "stopped"]
"""Only `failed` is the rank's own doing. `stopped` was ended by its launcher."""

StopReason = Literal["time_limit", "preemption", "requeue", "cancelled"]

UNNAMED = -1
"""A process whose rank a log does not give has this number, or a lower one."""
_NO_STACK, _NO_COLLECTIVES, _FROM_ZERO = Stack(), Collectives(), Numbering()


class Exit(Struct):
    rank: int
    host: str
    ending: Ending
    code: int | None
    """Negative for a signal, and None if it is not known."""
    time: float
    """When its trouble began, as nearly as is known, by its own host's clock."""
    error_type: str = ""
    message: str = ""
    location: str = ""
    out_of_memory: bool = False
    handled: bool = False
    """It caught the error, and then exited."""
    last_words: str = ""
    """If it exited with no error: the line that it had just written to standard error."""

    @property
    def cause(self) -> Literal["exception", "signal", "exit"]:
        if self.error_type:
            return "exception"
        killed = self.ending == "failed" if self.code is None else self.code < 0
        return "signal" if killed and self.ending != "finished" else "exit"


class Rank(Struct):
    rank: int
    host: str
    condition: Condition = "running"
    """After its end, this is how it stood in its last stall, or when the launcher stopped it."""
    idle_s: float = 0.0
    """For how long it has made no progress."""
    has_begun: bool = False
    """It has shown progress that we can see, so the lack of it can mean a hang."""
    parts: Parts = msgspec.field(default_factory=Parts)
    exit: Exit | None = None
    label: str = ""
    """What a log calls it, if it gives no rank."""

    role: str = ""
    """Empty unless the job has named it."""

    # What its supervisor has seen from outside.
    moves: int = 0
    """How many of its statuses have shown progress."""
    longest_pause_s: float = 0.0
    untrained_s: float = 0.0
    """The time since its last step, collective, send or receive."""
    printed: dict[str, str] = {}
    """The known errors in its recent output: each signature's name, and the line."""
    shortages: list[str] = []
    """What its host had run out of when the attempt failed."""
    cancelled_by: int | None = None
    """The signal that told its launcher to stop, or 0 if that is not known."""
    failed_probes: dict[str, str] = {}
    native_stack: list[str] | None = []
    """C frames from py-spy. None while they are being fetched."""

    def part(self, kind: type[P]) -> P | None:
        return self.parts.get(kind)

    @property
    def numbering(self) -> Numbering:
        return part.numbering if (part := self.part(StepCount)) else _FROM_ZERO

    def step_number(self, count: int) -> int:
        """The training's own number for a step that this process has counted from 0."""
        return self.numbering.number(count)

    def trial_of(self, count: int) -> int:
        return self.numbering.trial_of(count)

    @property
    def trial(self) -> int:
        return self.numbering.ranges[-1].trial

    @property
    def peer_group(self) -> str:
        """Equal for ranks that may be compared: those of one role, in one trial.

        Even if the job names no roles, ranks that step an optimizer are apart from the others.
        """
        return f"{self.role} {self.trial if self.steps else None}"

    @property
    def trial_start(self) -> int:
        """The count of its present trial's first step."""
        return self.numbering.start_of_trial(self.steps)

    @property
    def name(self) -> str:
        who = self.label or (f"rank {self.rank}" if self.rank > UNNAMED else "an unnamed rank")
        who += f" ({self.role})" if self.role else ""
        return f"{who} on host {self.host}" if self.host else who

    @property
    def ending(self) -> Ending | None:
        return self.exit.ending if self.exit else None

    # The parts that most detectors read. Each is empty if the rank did not send it.

    @property
    def steps(self) -> int:
        return part.count if (part := self.part(StepCount)) else 0

    @property
    def stack(self) -> Stack:
        return self.part(Stack) or _NO_STACK

    @property
    def collectives(self) -> Collectives:
        return self.part(Collectives) or _NO_COLLECTIVES

    @property
    def errors(self) -> list[Error]:
        return part.errors if (part := self.part(Errors)) else []


def _numbered_like(rank: Rank, peers: Numbering | None) -> Rank:
    if not (peers and (part := rank.part(StepCount))) or part.numbering == peers:
        return rank
    shared = replace(part, numbering=part.numbering.informed_by(peers))
    return rank if shared == part else replace(rank, parts=rank.parts.updated(shared))


class LostNode(Struct):
    node_rank: int | None
    host: str
    ranks: list[int]
    is_reported: bool = False
    """The scheduler has said that it failed."""


class Stop(Struct):
    """The job was ended from outside."""

    signal: int | None = None
    reason: StopReason | None = None


@dataclass
class Evidence:
    ranks: Sequence[Rank]
    """Those that have been heard of."""
    world_size: int
    attempt: int = 0
    at: float = 0.0
    hang_timeout: float = 0.0
    delay_s: float = 0.5
    """How old a rank's status may be."""
    final: bool = False
    """The attempt is over."""
    stop_reasons: frozenset[str] = frozenset()
    """Why launchers stopped their workers: `cancelled`, `rescaled`, `hang` or `error`.

    It is `stall` where only dumps with pending collectives show that the job was stuck.
    """
    lost: Sequence[LostNode] = ()
    open_findings: Sequence[Finding] = ()
    """What the detectors found the last time, and has not passed."""
    stop: Stop | None = None
    """From a log. A supervisor gives each rank's `cancelled_by` instead."""
    is_requeued: bool = False
    """An earlier launch of the job has run, though `attempt` may count from 0 again."""
    _derived: dict[object, object] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        """Often one rank loads the checkpoint or logs with `step=`. Its peers take its numbers."""
        best: dict[str, Numbering] = {}
        for rank in self.ranks:
            if rank.numbering.strength > best.get(rank.role, _FROM_ZERO).strength:
                best[rank.role] = rank.numbering
        if best:
            self.ranks = [_numbered_like(rank, best.get(rank.role)) for rank in self.ranks]

    @cached_property
    def by_rank(self) -> dict[int, Rank]:
        return {rank.rank: rank for rank in sorted(self.ranks, key=lambda rank: rank.rank)}

    @property
    def is_restart(self) -> bool:
        return self.is_requeued or self.attempt > 0

    @property
    def unheard(self) -> int:
        return max(self.world_size - len(self.ranks), 0)

    def having(self, kind: type[P]) -> list[tuple[Rank, P]]:
        """The ranks that have this part, each with it."""
        return [(rank, part) for rank in self.by_rank.values() if (part := rank.part(kind))]

    def by_role(self, kind: type[P]) -> list[list[tuple[Rank, P]]]:
        """Like `having`, with one list for each `peer_group`."""
        roles: dict[str, list[tuple[Rank, P]]] = {}
        for rank, part in self.having(kind):
            roles.setdefault(rank.peer_group, []).append((rank, part))
        return list(roles.values())

    def ended(self, *endings: Ending) -> list[Rank]:
        return [rank for rank in self.by_rank.values() if rank.ending in endings]

    def has_timed_out(self) -> bool:
        return "stall" in self.stop_reasons or bool(self.ended("timed_out"))

    def was_told_to_stop(self) -> bool:
        """If so, a lost peer is no fault: some launcher always stops its workers first."""
        rescaled = "rescaled" in self.stop_reasons and not self.ended("timed_out")
        return rescaled or "cancelled" in self.stop_reasons

    def pick(self, ranks: Iterable[int]) -> list[Rank]:
        return [self.by_rank[rank] for rank in ranks if rank in self.by_rank]

    def open(self, detector: str) -> list[Finding]:
        return [finding for finding in self.open_findings if finding.detector == detector]

    def derive(self, analysis: Callable[["Evidence"], T]) -> T:
        """Run an analysis that several detectors share, and keep its result."""
        if analysis not in self._derived:
            self._derived[analysis] = analysis(self)
        return cast(T, self._derived[analysis])

"""What a detector answers: a finding, with details whose type depends on the detector."""

from typing import Literal, NamedTuple, TypeVar

import msgspec

from rankscope._model.codec import Plain, Struct, replace, to_plain

D = TypeVar("D", bound="Details")
Severity = Literal["error", "warning", "info"]
FaultCategory = Literal["code", "resource", "hardware", "network", "unknown"]
Quantity = Literal[
    "own_time", "data_time", "step_time", "waiting", "failure_time", "memory", "loss"
]
Identity = tuple[str, str]
"""A finding's detector and key."""

_PUBLIC_FIELDS = (
    "kind attempt at severity category ranks hosts certain summary advice evidence "
    "began_at noticed_at ended_at step last_step cost_s trial role"
)


class Subject(NamedTuple):
    """What a finding is about. The page picks its charts from this."""

    quantity: Quantity | None = None
    function: str | None = None
    phase: str | None = None
    metric: str | None = None


class Citation(Struct):
    """A line of a log that a finding rests on."""

    file: str
    line: int
    """From 1. It is 0 for a dump."""
    text: str


class Details(Struct):
    """The facts behind a finding. Users get its fields as `evidence`."""

    def subject(self) -> Subject:
        return Subject()


class GpuFault(Details):
    uuid: str
    xids: list[int]
    last_at: float
    ecc_errors: int = 0
    lost: bool = False


class Failure(Details):
    """Why an attempt failed."""

    cause: str = ""
    """`culprit.cause` in events. If it is empty, the finding's kind is used."""
    detail: str = ""
    location: str = ""
    failed: str = ""
    """The ranks that failed alike, in words."""
    gpu: GpuFault | None = None
    """An error of the culprit's GPU that came just before."""

    def subject(self) -> Subject:
        return Subject("failure_time")


class RankRow(Struct):
    """Ranks that have something in common."""

    ranks: str
    """In words, as `ranks 0, 2-3`."""
    rank_ranges: list[tuple[int, int]]
    """The same ranks: the first and last of each run, for up to 64 runs."""

    @property
    def numbers(self) -> set[int]:
        return {rank for first, last in self.rank_ranges for rank in range(first, last + 1)}


class WaitRow(RankRow):
    operation: str
    tensors: str
    place: str
    waits_for: str


class StackRow(RankRow):
    condition: str
    waiting: bool
    last_collective: str
    stack: str


class Waits(Failure, kw_only=True):
    """A failure, or a long pause, in which ranks waited for one another."""

    waits: list[WaitRow]
    stacks: list[StackRow]
    idle_s: float | None = None
    """How long the job had stood still when this was noticed."""

    def subject(self) -> Subject:
        return Subject("waiting")


class Finding(Struct):
    kind: str
    severity: Severity
    summary: str
    """What happened, for someone who has just been woken. No code reads it."""
    advice: str
    category: FaultCategory = "unknown"
    ranks: list[int] = []
    """The ranks to blame, the likeliest first. Empty if that is not known."""
    certain: bool = False
    details: Details = msgspec.field(default_factory=Details)
    key: str = ""
    """Tells one detector's findings apart. While a key keeps coming, it is the same finding."""
    is_stall: bool = False
    """The job is alive, and has stopped for good. RANKSCOPE_ON_HANG=fail acts on this."""
    includes: Identity | None = None
    """Another finding, whose summary is a part of this one's."""

    began_at: float = 0.0
    """If the detector leaves it out, `verdict.py` works it out."""
    ended_at: float | None = None
    """None while the trouble lasts, and if it lasted until the attempt's end."""
    step: int | None = None
    """The first step that it affected, counted from 0."""
    last_step: int | None = None
    """The last one, once it has ended."""
    cost_s: float | None = None
    """The time that the job has lost to it."""

    # A detector need not set the rest.
    detector: str = ""
    attempt: int = 0
    noticed_at: float = 0.0
    hosts: list[str] = []
    role: str = ""
    trial: int | None = None
    """Which of its process's models it is about, from 0. None if there has been only one."""
    has_passed: bool = False
    """Its detector no longer reports it. One that has ended, like a NaN, may still be reported."""
    citations: list[Citation] = []
    was_replaced: bool = False
    """It passed because a better account took its place, and not because the job recovered."""
    note: str = ""
    """The end of `summary` that gives the role and the trial. `verdict.py` keeps it up to date."""

    @property
    def identity(self) -> Identity:
        return self.detector, self.key

    @property
    def headline(self) -> str:
        label = (
            f"attempt {self.attempt}" if self.severity == "error" else self.kind.replace("_", " ")
        )
        return f"{label}: {self.summary}"

    def details_as(self, kind: type[D]) -> D | None:
        return self.details if isinstance(self.details, kind) else None

    def lasting_until(self, moment: float) -> "Finding":
        """A stall costs the job all the time that it lasts."""
        return replace(self, cost_s=max(moment - self.began_at, 0.0)) if self.is_stall else self

    def passed(self, moment: float, was_replaced: bool = False) -> "Finding":
        """It ended at `moment`, unless its detector has seen it end earlier."""
        ended_at = self.ended_at or moment
        lasted = self.lasting_until(ended_at)
        return replace(lasted, ended_at=ended_at, has_passed=True, was_replaced=was_replaced)

    def public_fields(self) -> dict[str, Plain]:
        """As users get it, in `report --json` and at the webhook."""
        lines = {"lines": to_plain(self.citations)} if self.citations else {}
        renamed = {"at": self.noticed_at, "evidence": to_plain(self.details) | lines}
        fields = msgspec.structs.asdict(self) | renamed
        return {name: fields[name] for name in _PUBLIC_FIELDS.split()}

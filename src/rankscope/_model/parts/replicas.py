"""Checksums of the parameters that should be equal on several ranks."""

from typing import Literal, NamedTuple

from rankscope._model.codec import Struct
from rankscope._model.finding import Details, RankRow, Subject
from rankscope._model.parts import Part

DIGITS = 4
"""The length of one checksum, in hexadecimal digits."""

Coverage = Literal["wrapped", "unfrozen", "outside", "dtensor"]
"""DDP reduces the gradients of `wrapped` parameters. It does not for those that were `unfrozen`
after it wrapped them, or that an optimizer trains `outside` it. A `dtensor` says that it is
replicated."""
Unsynced = Literal["bypass", "no_sync"]
Cause = Literal["bypass", "no_sync", "unfrozen", "outside", "learning_rate", "one", "unknown"]
"""It is `one` if a single parameter differs, and nothing else explains it."""


class PeerGroup(NamedTuple):
    """A process group, in a form whose size does not grow with the job."""

    digest: int
    """A hash of its members' ranks."""
    size: int


class Check(NamedTuple):
    """The checksums of one share of the parameters, taken as a backward pass began."""

    update: int
    """How many times the replicas should have been updated alike. It decides when to check."""
    collectives: int
    """The group's count of them. Ranks that differ in it were not at the same point."""
    share: int
    """A hash of the share's place and sizes."""
    steps: int
    sums: str
    """One checksum for each parameter, or each slice of a large one."""
    rates: tuple[float, ...]
    """The first learning rates of the optimizer that trains them."""
    steps_before: int
    """The step count at this share's previous check, or -1."""
    sums_before: int
    """A hash of that check's `sums`."""
    time: float = 0.0


class ReplicaSet(Struct):
    """Parameters that the ranks of one group should hold alike."""

    model: int
    """It counts the process's wrappers and sharded models, which all ranks make in one order."""
    coverage: Coverage
    group: PeerGroup
    checks: list[Check]
    """The latest, oldest first. An `outside` set also keeps its first."""
    names: dict[int, list[str]] = {}
    """For each share, the parameter behind each checksum. Only a group's first rank sends them."""
    unsynced_by: Unsynced | None = None
    unsynced_at: int = 0
    """The first step that ended with gradients that DDP had not reduced."""
    unsynced_s: float = 0.0
    """How long ago that was."""
    is_rewritten: bool = False
    """After such a step the job changed the weights itself, as local SGD does to average them."""


class Replicas(Part):
    name = "replicas"

    sets: list[ReplicaSet]


class ReplicaRow(RankRow):
    checksum: str
    learning_rate: str


class Divergence(Details):
    cause: Cause
    parameters: str
    equal_before_step: int | None
    different_before_step: int
    replicas: list[ReplicaRow]

    def subject(self) -> Subject:
        return Subject("loss")

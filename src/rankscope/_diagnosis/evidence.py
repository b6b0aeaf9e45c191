"""What is known about an attempt at one moment. It is plain data, and survives JSON."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeVar

from rankscope._diagnosis.exits import Exit
from rankscope._diagnosis.finding import Finding

T = TypeVar("T")
Condition = Literal["running", "unresponsive", "stopped", "exited", "silent", "unobserved"]


class Rank(NamedTuple):
    rank: int
    host: str
    condition: Condition = "running"
    """Once it has ended, how it stood before: in its last stall, or as the launcher stepped in."""
    idle_s: float = 0.0
    has_begun: bool = False
    parts: dict[str, Any] = {}  # noqa: RUF012 - Never changed in place.
    """What each probe, and the supervisor itself, has to say. See `_base/status.py`."""
    exit: Exit | None = None

    @property
    def name(self) -> str:
        return f"rank {self.rank} on host {self.host}"

    @property
    def ending(self) -> str | None:
        return self.exit.ending if self.exit else None

    @property
    def stack(self) -> dict[str, Any]:
        return self.parts.get("stack") or {}

    def to_json(self) -> dict[str, Any]:
        return self._asdict() | {"exit": self.exit and self.exit._asdict()}

    @staticmethod
    def from_json(fields: dict[str, Any]) -> "Rank":
        ended = fields.get("exit") and Exit(**_known(Exit._fields, fields["exit"]))
        return Rank(**_known(Rank._fields, fields))._replace(exit=ended)


def _known(names: Sequence[str], fields: dict[str, Any]) -> dict[str, Any]:
    return {name: fields[name] for name in names if name in fields}


class LostNode(NamedTuple):
    node_rank: int | None
    host: str
    ranks: Sequence[int]


@dataclass
class Evidence:
    ranks: Sequence[Rank]
    """Those that have been heard of."""
    world_size: int
    attempt: int = 0
    at: float = 0.0
    hang_timeout: float = 0.0
    delay_s: float = 0.5
    """How old the news of a rank may be."""
    final: bool = False
    """The attempt is over."""
    stop_reasons: frozenset[str] = frozenset()
    """Why launchers stopped their workers: `cancelled`, `rescaled`, `hang` or `error`."""
    lost: Sequence[LostNode] = ()
    open_findings: Sequence[Finding] = ()
    _derived: dict[object, Any] = field(default_factory=dict, init=False, repr=False)

    @cached_property
    def by_rank(self) -> dict[int, Rank]:
        return {rank.rank: rank for rank in sorted(self.ranks, key=lambda rank: rank.rank)}

    @property
    def unheard(self) -> int:
        return max(self.world_size - len(self.ranks), 0)

    def ended(self, *endings: str) -> list[Rank]:
        return [rank for rank in self.by_rank.values() if rank.ending in endings]

    def was_told_to_stop(self) -> bool:
        """One launcher is always first to stop its workers, and then the others' lose peers."""
        rescaled = "rescaled" in self.stop_reasons and not self.ended("timed_out")
        return rescaled or "cancelled" in self.stop_reasons

    def pick(self, ranks: Iterable[int]) -> list[Rank]:
        return [self.by_rank[rank] for rank in ranks if rank in self.by_rank]

    def open(self, detector: str) -> list[Finding]:
        return [finding for finding in self.open_findings if finding.detector == detector]

    def derive(self, analysis: Callable[["Evidence"], T]) -> T:
        """An analysis that several detectors share, made once."""
        if analysis not in self._derived:
            self._derived[analysis] = analysis(self)
        return self._derived[analysis]  # type: ignore[no-any-return]

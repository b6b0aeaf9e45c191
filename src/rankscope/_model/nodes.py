"""What the supervisors of one attempt tell each other."""

from typing import NamedTuple, TypeVar

from rankscope._base import names
from rankscope._base.records import Attributes
from rankscope._model import codec
from rankscope._model.codec import Struct
from rankscope._model.evidence import Rank
from rankscope._model.finding import Severity
from rankscope._model.parts.progress import Numbering
from rankscope._model.verdict import Verdict

T = TypeVar("T", "NodeStatus", "JobStatus")

_VERSION = "4 "
"""Every post begins with this. Nodes that differ in it ignore each other."""


class Placement(NamedTuple):
    """An attempt's size, and this node's place in it."""

    attempt: int
    node_rank: int
    nodes: int
    world_size: int

    def attributes(self) -> Attributes:
        return {
            names.ATTEMPT: self.attempt,
            names.NODE_RANK: self.node_rank,
            names.WORLD_SIZE: self.world_size,
        }


class Training(Struct):
    """How much of an attempt went to training."""

    began_at: float | None = None
    training_s: float = 0.0
    checkpoint_s: float = 0.0
    compile_s: float = 0.0
    startup_compile_s: float = 0.0
    """The part of `compile_s` that came before `began_at`."""
    steps: int = 0
    checkpoints: int = 0
    numbering: Numbering = Numbering()


class Stall(NamedTuple):
    began_at: float
    ended_at: float | None
    """When the job went on again, if it did."""


class OpenFinding(NamedTuple):
    kind: str
    severity: Severity


class NodeStatus(Struct):
    """What each node posts. Its size depends only on the node's own ranks."""

    serial: int
    """It changes with every post, so a reader can tell that the node is alive."""
    ranks: list[Rank] = []
    stop_reason: str | None = None
    ended: bool = False


class JobStatus(Struct):
    """What the leader posts."""

    serial: int = 0
    usual_by_group: dict[str, float] = {}
    """For each `Rank.peer_group`, how long a rank that is on time works on a step."""
    stragglers: list[int] = []
    hung: list[int] | None = None
    """The suspects, while the job is stalled."""
    verdict: Verdict | None = None
    wants_dumps: bool = False
    """The ranks that wait should dump their flight recorders."""
    failing: bool = False
    """On some node, a worker has failed."""
    nodes_heard: int = 0
    training: Training | None = None
    stalls: list[Stall] = []
    findings: list[OpenFinding] = []


def to_post(status: NodeStatus | JobStatus) -> str:
    return _VERSION + codec.to_json(status)


def from_post(kind: type[T], text: str) -> T | None:
    """None if another version of rankscope wrote it."""
    is_ours = text.startswith(_VERSION)
    return codec.from_json(kind, text.removeprefix(_VERSION)) if is_ours else None

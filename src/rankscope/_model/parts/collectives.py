"""Where a rank stands in its collectives, sends and receives."""

from collections.abc import Sequence
from typing import NamedTuple

from rankscope._model.codec import Struct
from rankscope._model.parts import Part


class Collective(Struct):
    """One entry of torch's flight recorder."""

    seq: int
    op: str
    sizes: list[list[int]] = []
    dtypes: list[str] = []
    place: str = ""
    usual: bool | None = None
    """Whether this call has followed the same call before. None if there is no history."""
    first_time: bool = False
    """It is the first recorded call from its line of code."""
    in_thread: bool = False
    """A Python thread other than the main one made it."""
    pending: bool = False
    started: bool | None = None
    """Whether the device has reached it. It is known only with NCCL's timing on."""


class RankRange(Struct):
    start: int
    stop: int
    step: int


class Group(Struct):
    """A process group, as one of its members sees it."""

    label: str
    backend: str
    ranks: list[int] | RankRange
    """Empty if the members are not known."""
    recent: list[Collective]

    @property
    def members(self) -> Sequence[int]:
        ranks = self.ranks
        return ranks if isinstance(ranks, list) else range(ranks.start, ranks.stop, ranks.step)

    def find(self, seq: int) -> Collective | None:
        return next((each for each in reversed(self.recent) if each.seq == seq), None)


class CollectiveId(NamedTuple):
    group: str
    seq: int


class PendingTransfer(NamedTuple):
    kind: str
    """`send` or `recv`."""
    peer: int
    is_next: bool
    """It is in the oldest batch that the rank's device has not finished."""


class Collectives(Part):
    name = "collectives"

    pending: bool = False
    on_device: bool = False
    """The collectives run on a device, so the host can be anywhere while they wait."""
    unrecorded: str = ""
    """A backend of the job's that has no flight recorder which we can read."""

    # The rest needs a dump of the recorder, which is taken only in a stall or after an error.
    is_dumped: bool = False
    groups: dict[str, Group] = {}
    oldest: CollectiveId | None = None
    """The first collective that is pending."""
    last: CollectiveId | None = None
    transfer_pending: bool = False
    """On the device, a send or a receive comes before any pending collective."""
    transfers: list[PendingTransfer] = []

    def find(self, which: CollectiveId | None) -> Collective | None:
        group = self.groups.get(which.group) if which else None
        return group.find(which.seq) if which and group else None


class TransferCount(NamedTuple):
    group: str
    peer: int
    """-1 for a receive from any rank."""
    sent: int
    received: int


class Transfer(NamedTuple):
    kind: str
    peer: int
    shape: list[int]


class Transfers(Part):
    """The sends and receives that the host has posted. Sent while the rank makes no progress."""

    name = "p2p"

    counts: list[TransferCount]
    last: list[Transfer]
    usual: bool
    """Whether the latest has followed the same operation before."""


class TransferTensor(NamedTuple):
    kind: str
    peer: int
    shape: tuple[int, ...]
    dtype: str
    bytes: int


class TransferTensors(Part):
    name = "p2p_tensors"

    tensors: list[TransferTensor]
    """The latest distinct ones that it has sent or received into, the newest last."""

"""Which of the processes that have spoken up are the job's ranks."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from rankscope._base.job.launch import Place

# How a process came to speak up, from the weakest reason to the strongest. It is the first Python
# under the command; a launcher gave it a number; it made an optimizer; it joined a process group.
KINDS = ("first", "given", "trains", "joined")
# Where a group need not wait for all of its ranks, the others join it within this.
_GATHERING_S = 2.0


@dataclass
class Claim:
    key: int
    kind: str = "first"
    place: Place = field(default_factory=Place)
    spawned: int | None = None
    """How many processes its `mp.spawn` started."""
    master: str = ""
    at: float = 0.0
    formed_at: float | None = None
    is_left_over: bool = False
    """It ran beside an attempt that is over, as the ranks' parent does."""
    has_ended: bool = False
    code: int | None = None

    @property
    def has_failed(self) -> bool:
        return self.has_ended and self.code != 0


class Lineup(NamedTuple):
    ranks: dict[int, Claim]
    world_size: int


def line_up(claims: Sequence[Claim], task: Sequence[int]) -> Lineup:
    """Of several that give one rank, the one with the best reason has it, or else the latest."""
    index, tasks = task
    joined = [claim for claim in claims if claim.kind == "joined"]
    numbered = [claim for claim in claims if claim.kind != "first"]
    if not numbered:
        # The task's latest Python stands in for its rank, and between two of those the command.
        ordered = sorted(claims, key=lambda claim: (not claim.has_ended, claim.has_failed))
        is_rank = any(claim.place.rank == index for claim in claims)
        return Lineup({index: ordered[-1]} if is_rank else {}, tasks)
    spawned = max((claim.spawned or 0 for claim in numbered), default=0)
    if joined:
        rank, local_rank, _, size = joined[0].place
        first = rank - local_rank if rank is not None and local_rank is not None else 0
    else:
        first, size = index * spawned, spawned * tasks
        size = size or next((c.place.world_size for c in numbered[::-1] if c.place.world_size), 0)
    size = size or 1 + max(claim.place.rank or claim.place.local_rank or 0 for claim in numbered)
    ranks: dict[int, Claim] = {}
    for claim in sorted(numbered, key=lambda claim: (KINDS.index(claim.kind), claim.at)):
        rank, local_rank, _, stated = claim.place
        if rank is None and local_rank is not None:
            rank = first + local_rank
        elif rank is None and size == 1:
            rank = 0
        elif stated not in (None, size):  # The parent of ranks, or one of another job.
            continue
        if rank is None or not 0 <= rank < size:
            continue
        if not (rank in ranks and ranks[rank].kind == "joined"):
            ranks[rank] = claim
    return Lineup(ranks, size)


def place_node(lineup: Lineup, task: Sequence[int], now: float) -> tuple[int, int] | None:
    """This node's number and the count of nodes, or None while more ranks may yet come here."""
    here, size = len(lineup.ranks), lineup.world_size
    if here == size:
        return 0, 1
    if task[1] > 1:
        return (task[0], task[1]) if here >= size // task[1] else None
    formed = [claim.formed_at for claim in lineup.ranks.values()]
    if not all(at is not None and now - at >= _GATHERING_S for at in formed):
        return None
    first = min(lineup.ranks)
    is_block = size % here == 0 and first % here == 0 and max(lineup.ranks) == first + here - 1
    return (first // here, size // here) if is_block else (0, 1)

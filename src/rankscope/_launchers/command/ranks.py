"""Deciding which of the registered processes are the job's ranks, and which node this is."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from rankscope._base.job.launch import Place
from rankscope._model.command import Stage
from rankscope._model.command_parent import Task

# Some backends form a group before all ranks have joined. The other local ranks get this long.
_LATE_JOIN_S = 2.0


@dataclass
class TrackedProcess:
    """What the supervisor knows about a process that has registered."""

    key: int
    stage: Stage = Stage.STARTED
    place: Place = field(default_factory=Place)
    spawned: int | None = None
    """How many processes the `mp.spawn` call that started this one has started."""
    master: str = ""
    role: str = ""
    registered_at: float = 0.0
    formed_at: float | None = None
    """When its process group was formed."""
    is_left_over: bool = False
    """It has outlived an attempt, as the ranks' parent does, and must not start another."""
    has_ended: bool = False
    code: int | None = None

    @property
    def has_joined(self) -> bool:
        return self.stage is Stage.JOINED

    @property
    def has_failed(self) -> bool:
        return self.has_ended and self.code != 0


class RankMap(NamedTuple):
    ranks: dict[int, TrackedProcess]
    world_size: int


def assign_ranks(processes: Sequence[TrackedProcess], task: Task) -> RankMap:
    """If several processes state one rank, the highest stage gets it, and then the latest."""
    numbered = [each for each in processes if each.stage > Stage.STARTED]
    if not numbered:
        # Until a process acts like a rank, the task's latest running process stands in for it.
        ordered = sorted(processes, key=lambda each: (not each.has_ended, each.has_failed))
        is_rank = any(each.place.rank == task.number for each in processes)
        return RankMap({task.number: ordered[-1]} if is_rank else {}, task.total)
    first, size = _first_rank_and_world_size(numbered, task)
    ranks: dict[int, TrackedProcess] = {}
    for process in sorted(numbered, key=lambda each: (each.stage, each.registered_at)):
        rank, local_rank, _, stated_size = process.place
        if rank is None and local_rank is not None:
            rank = first + local_rank
        elif rank is None and size == 1:
            rank = 0
        elif stated_size not in (None, size):  # It is the ranks' parent, or part of another job.
            continue
        if rank is not None and 0 <= rank < size and not (rank in ranks and ranks[rank].has_joined):
            ranks[rank] = process
    return RankMap(ranks, size)


def _first_rank_and_world_size(numbered: Sequence[TrackedProcess], task: Task) -> tuple[int, int]:
    """The first rank is the global rank of this node's local rank 0."""
    places = [each.place for each in numbered]
    if joined := next((each for each in numbered if each.has_joined), None):
        rank, local_rank, _, size = joined.place
        first = rank - local_rank if rank is not None and local_rank is not None else 0
    else:
        spawned = max(each.spawned or 0 for each in numbered)
        first, size = task.number * spawned, spawned * task.total
        size = size or next((each.world_size for each in places[::-1] if each.world_size), 0)
    return first, size or 1 + max(each.rank or each.local_rank or 0 for each in places)


def place_node(rank_map: RankMap, task: Task, now: float) -> Task | None:
    """Return this node's number and the node count, or None while more local ranks may register."""
    ranks, size = rank_map
    here = len(ranks)
    if here == size:
        return Task(0, 1)
    if task.total > 1:
        return task if here >= size // task.total else None
    formed = [each.formed_at for each in ranks.values()]
    if not all(at is not None and now - at >= _LATE_JOIN_S for at in formed):
        return None
    # No scheduler has numbered the nodes, so assume that each has an equal block of ranks.
    first = min(ranks)
    is_block = size % here == 0 and first % here == 0 and max(ranks) == first + here - 1
    return Task(first // here, size // here) if is_block else Task(0, 1)

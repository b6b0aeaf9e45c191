"""Which processes under one command belong to another world than the one that it watches.

Each world has its own rank 0 and its own groups, so the ranks of another one leave this
supervisor, and watch themselves as with `watch()`. Readers join the worlds into one job again.
"""

from collections.abc import Collection, Sequence

from rankscope._launchers.command.ranks import TrackedProcess
from rankscope._model.command import Register, Stage
from rankscope._model.command_parent import Task


def _port(master: str) -> str:
    """Ranks of one world may call its host by different names."""
    return master.rpartition(":")[2]


def _collide(request: Register, other: TrackedProcess) -> bool:
    own, theirs = request.place, other.place
    sizes = {own.world_size, theirs.world_size} - {None}
    return len(sizes) > 1 or (own.rank is not None and own.rank == theirs.rank)


class OtherWorlds:
    def __init__(self, task: Task) -> None:
        self._task = task
        self._roles: set[str] = set()
        self._ports: set[str] = set()

    def holds(
        self, request: Register, processes: Sequence[TrackedProcess], rank_keys: Collection[int]
    ) -> bool:
        """Whether the process belongs to one. Its peers will then get the same answer."""
        if request.stage < Stage.TRAINING:
            return False
        others = [each for each in processes if each.key != request.key]
        port, is_joining = _port(request.master), request.stage is Stage.JOINED
        if request.role in self._roles or (is_joining and port in self._ports):
            return True
        # Once a rank has ended, a new group is the next attempt, whatever is left of the last.
        if any(each.has_joined and each.has_ended for each in others):
            return False
        joined = [each for each in others if each.has_joined]
        if is_joining:
            is_part_of_tasks = 1 < (request.place.world_size or 0) < self._task.total
            ports = {_port(each.master) for each in joined if each.master}
            if is_part_of_tasks or (port and ports and port not in ports):
                self._ports |= {port} - {""}
                return True
            return False
        is_taken = any(
            (each.stage >= Stage.TRAINING or each.key in rank_keys)
            and not each.has_ended
            and each.role not in (request.role, *self._roles)
            and _collide(request, each)
            for each in others
        )
        if request.role and is_taken and not any(each.role == request.role for each in joined):
            self._roles.add(request.role)
            return True
        return False

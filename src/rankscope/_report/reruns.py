"""Telling apart runs that have one job id, as processes that only use the library can.

They take it from the master's address, or from torchrun's run id, and the next run may have the
same. A new run shows itself when another process takes a rank whose holder has ended.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from rankscope._base import names
from rankscope._base.records import Attributes


class Member(NamedTuple):
    """What a writer was to its job."""

    attempt: int
    rank: int | None
    family: object
    """Equal for a rank, for its loader's workers, and for the rank after `configure`."""

    @staticmethod
    def of(resource: Attributes) -> "Member":
        process = resource.get(names.HOST), resource.get(names.PID)
        family = resource.get(names.PROCESS_FAMILY, process)
        return Member(resource.get(names.ATTEMPT, 0), resource.get(names.RANK), family)


class Life(NamedTuple):
    first_write: float
    last_write: float
    """Infinite while it lives."""


def split(members: Mapping[str, Member], life_of: Callable[[str], Life]) -> list[list[str]]:
    """The writers of each run, the oldest run first."""
    writers: dict[Member, list[str]] = {}
    for writer, member in members.items():
        writers.setdefault(member, []).append(writer)
    if len({member[:2] for member in writers}) == len(writers):
        return [list(members)]
    lives = {
        member: Life(
            min(life_of(w).first_write for w in own), max(life_of(w).last_write for w in own)
        )
        for member, own in writers.items()
    }
    runs: list[list[Member]] = [[]]
    held_until: dict[object, float] = {}
    for member in sorted(lives, key=lives.__getitem__):
        began, joining = lives[member].first_write, [member]
        if (freed := held_until.get(member[:2], began)) < began:
            # Ranks that the earlier run did not have may have started a moment before this one.
            early = [
                m for m in runs[-1] if freed < lives[m].first_write and began <= lives[m].last_write
            ]
            runs[-1] = [each for each in runs[-1] if each not in early]
            runs.append([])
            held_until, joining = {}, [*early, member]
        for each in joining:
            runs[-1].append(each)
            held_until[each[:2]] = max(held_until.get(each[:2], 0.0), lives[each].last_write)
    return [[writer for member in run for writer in writers[member]] for run in runs]

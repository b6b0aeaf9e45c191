"""Telling apart runs that share a job id.

Without a launcher of ours, the id comes from the master's address or from torchrun's run id, so the
next run may get the same one. A new run begins when a process takes a rank whose holder has ended.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from rankscope._base import names
from rankscope._report.reading.processes import Resource


class RankHolder(NamedTuple):
    """The process that held a rank in an attempt."""

    attempt: int
    rank: int | None
    family: object
    """The same for a rank's process, its data loader workers, and its writer after `configure`."""

    @staticmethod
    def of(resource: Resource) -> "RankHolder":
        process = resource.host, resource.attributes.get(names.PID)
        family = resource.attributes.get(names.PROCESS_FAMILY, process)
        return RankHolder(resource.attempt, resource.rank, family)

    @property
    def place(self) -> tuple[int, int | None]:
        return self.attempt, self.rank


class Lifetime(NamedTuple):
    first_write: float
    last_write: float
    """Infinite while the process is alive."""


def split(
    holders: Mapping[str, RankHolder], lifetime_of: Callable[[str], Lifetime]
) -> list[list[str]]:
    """Return the writers of each run, the oldest run first."""
    writers: dict[RankHolder, list[str]] = {}
    for writer, holder in holders.items():
        writers.setdefault(holder, []).append(writer)
    if len({holder.place for holder in writers}) == len(writers):
        return [list(holders)]
    lives = {
        holder: Lifetime(
            min(lifetime_of(w).first_write for w in own),
            max(lifetime_of(w).last_write for w in own),
        )
        for holder, own in writers.items()
    }
    runs: list[list[RankHolder]] = [[]]
    held_until: dict[object, float] = {}
    for holder in sorted(lives, key=lives.__getitem__):
        began, joining = lives[holder].first_write, [holder]
        if (freed := held_until.get(holder.place, began)) < began:
            # Ranks that the earlier run did not have may have started a moment before this one.
            early = [
                m for m in runs[-1] if freed < lives[m].first_write and began <= lives[m].last_write
            ]
            runs[-1] = [each for each in runs[-1] if each not in early]
            runs.append([])
            held_until, joining = {}, [*early, holder]
        for each in joining:
            runs[-1].append(each)
            held_until[each.place] = max(held_until.get(each.place, 0.0), lives[each].last_write)
    return [[writer for holder in run for writer in writers[holder]] for run in runs]

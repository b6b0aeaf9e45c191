"""Which launches make up one job: those that follow each other, and those that run side by side.

A *launch* is one `rankscope run` or `exec` over all of its nodes. A scheduler's id alone does not
join two of them, since one allocation may hold a sweep, or a day of someone's experiments.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from rankscope._base import names
from rankscope._base.records import Attributes

# A launch may still write its last records while the next starts, and hosts' clocks differ.
_OVERLAP_S = 2.0


class Origin(NamedTuple):
    """What a launch's supervisors know of the job that it belongs to."""

    name: str = ""
    """The id that the user gave."""
    scheduler_id: str = ""
    requeues: int = 0
    role: str = ""
    service: str = ""

    @staticmethod
    def of(resource: Attributes) -> "Origin":
        role = resource.get(names.ROLE, "")
        return Origin(
            resource.get(names.JOB_NAME, ""),
            resource.get(names.SCHEDULER_ID, ""),
            resource.get(names.REQUEUES, 0),
            "" if role == "default" else role,
            resource.get(names.SERVICE_NAME, ""),
        )

    @property
    def job(self) -> str:
        return self.name or self.scheduler_id

    def shares_allocation(self, other: "Origin") -> bool:
        mine, theirs = ((each.scheduler_id, each.requeues) for each in (self, other))
        return bool(self.scheduler_id) and mine == theirs


class Launch(NamedTuple):
    job_id: str
    origin: Origin
    started_at: float
    ended_at: float
    """Infinite while it runs."""
    command: str
    attempts: int
    has_trained: bool


World = list[Launch]
"""The launches of one set of ranks, one after the other."""


def _follows(launch: Launch, before: Launch) -> bool:
    new, old = launch.origin, before.origin
    is_same_work = new.name or (new.service == old.service and new.requeues >= old.requeues)
    has_ended = before.ended_at <= launch.started_at + _OVERLAP_S
    is_twin = before.ended_at > launch.started_at and launch.started_at - before.started_at < 10
    return bool(is_same_work and new.role == old.role and has_ended and not is_twin)


def _worlds(launches: Sequence[Launch]) -> list[World]:
    is_chained = any(each.origin.name or each.origin.requeues for each in launches)
    worlds: list[World] = []
    for launch in sorted(launches, key=lambda each: each.started_at):
        free = [world for world in worlds if is_chained and _follows(launch, world[-1])]
        if free:
            max(free, key=lambda world: world[-1].command == launch.command).append(launch)
        else:
            worlds.append([launch])
    return worlds


def _work_together(one: World, other: World) -> bool:
    if one[0].origin.name:
        return True
    overlap = (a.started_at < b.ended_at and b.started_at < a.ended_at for a in one for b in other)
    return one[0].origin.role != other[0].origin.role and any(overlap)


def jobs(launches: Iterable[Launch]) -> Iterator[list[World]]:
    """Group launches that have one `Origin.job`. In each job, the world that trains comes first."""
    found: list[list[World]] = []
    for world in _worlds(list(launches)):
        joined = [job for job in found if any(_work_together(world, each) for each in job)]
        found = [job for job in found if job not in joined]
        found.append([*(each for job in joined for each in job), world])
    for job in found:
        yield sorted(job, key=lambda world: not any(each.has_trained for each in world))

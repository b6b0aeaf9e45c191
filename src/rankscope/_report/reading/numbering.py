"""The training's own step numbers, and the trials, of each worker of a run."""

from collections.abc import Sequence

from rankscope._base import names
from rankscope._export.journal.layout import Category
from rankscope._model import codec
from rankscope._model.parts.progress import Numbering, StepRange
from rankscope._report.reading.processes import Process

_RANKS_READ = 8


def _recorded(process: Process) -> Numbering:
    ranges = [StepRange()]
    for record in process.lifecycle():
        if record.name == names.WORKER_STEPS:
            newer = codec.from_json(list[StepRange], record.attributes[names.NUMBERING_JSON])
            while ranges and ranges[-1].first_count >= newer[0].first_count:
                ranges.pop()
            ranges += newer
    return Numbering(tuple(ranges))


def numberings(processes: Sequence[Process]) -> dict[str, Numbering]:
    """By each process's name. A worker takes the numbers that a peer of its role knows better."""
    own = {each.name: Numbering() if each.is_agent else _recorded(each) for each in processes}
    peers = {
        each.name: (each.resource.attempt, each.resource.attributes.get(names.ROLE))
        for each in processes
    }
    best = {peers[name]: own[name] for name in sorted(own, key=lambda name: own[name].strength)}
    return {name: numbering.informed_by(best[peers[name]]) for name, numbering in own.items()}


def of_attempts(processes: Sequence[Process]) -> dict[int, Numbering]:
    """The best informed numbering in each attempt, among its lowest and its highest ranks."""
    workers: dict[int, list[Process]] = {}
    for each in sorted(processes, key=lambda each: each.rank or 0):
        if not each.is_agent and each.segments(Category.LIFECYCLE):
            workers.setdefault(each.resource.attempt, []).append(each)
    return {
        attempt: max(
            map(_recorded, dict.fromkeys([*own[:_RANKS_READ], *own[-_RANKS_READ:]])),
            key=lambda numbering: (numbering.strength, len(numbering.ranges)),
        )
        for attempt, own in workers.items()
    }

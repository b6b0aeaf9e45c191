"""Where a job's wall time went, over all of its attempts."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import median
from typing import NamedTuple

from rankscope._base.names import TIME_CATEGORIES
from rankscope._diagnosis import repeats
from rankscope._model.evidence import Evidence
from rankscope._model.finding import Finding
from rankscope._model.nodes import Stall, Training
from rankscope._model.parts.progress import Numbering
from rankscope._model.parts.timing import Timing

Period = tuple[float, float | None]
AttemptSplit = dict[str, float]
"""Seconds, by category."""

_SUREST_FIRST = ("queued", "hung", "training", "repeated", "checkpoint", "compile")


class RankTime(NamedTuple):
    """One rank's account of one attempt."""

    first_step_at: float
    """When its first step ended. The steps and the training that follow are counted from then."""
    steps: int
    training_s: float
    checkpoint_s: float
    compile_s: float = 0.0
    startup_compile_s: float = 0.0
    checkpoints: int = 0
    numbering: Numbering | None = None
    """None if it steps no optimizer."""


def training_of(ranks: Sequence[RankTime]) -> Training:
    """The least of the ranks' times: while one pauses, the rest count their wait as training."""
    ranks = [rank for rank in ranks if rank.numbering] or ranks  # Others only serve the trainers.
    if not ranks:
        return Training()
    most = max(rank.steps for rank in ranks)
    least = min(rank.training_s for rank in ranks if rank.steps >= 0.9 * most)
    one_step = least / max(most, 1)  # The rest of the first step is start-up.
    compiler = max(ranks, key=lambda rank: rank.compile_s)
    return Training(
        median(rank.first_step_at for rank in ranks) - one_step,
        least + one_step,
        max(rank.checkpoint_s for rank in ranks),
        compiler.compile_s,
        compiler.startup_compile_s,
        most + 1,
        max(rank.checkpoints for rank in ranks),
        max(ranks, key=lambda rank: rank.steps).numbering or Numbering(),
    )


def training_so_far(evidence: Evidence) -> Training:
    return training_of(
        [
            RankTime(
                timing.first_step_at,
                (rank.steps or timing.iterations) - 1,
                timing.training_s,
                timing.checkpoint_s,
                timing.compile_s,
                timing.startup_compile_s,
                numbering=rank.numbering if rank.steps else None,
            )
            for rank, timing in evidence.having(Timing)
            if timing.first_step_at
        ]
    )


class AttemptTime(NamedTuple):
    ended_at: float
    """The present, if the attempt is still running."""
    training: Training
    stalls: Sequence[Stall]
    has_succeeded: bool = False


@dataclass
class WallTime:
    wall_s: float
    goodput: float | None
    """None if no step was seen, so that training cannot be told from the rest."""
    spent_s: dict[str, float]


def stalls_in(findings: Iterable[Finding]) -> list[Stall]:
    return [Stall(each.began_at, each.ended_at) for each in findings if each.is_stall]


def _covered(periods: Iterable[tuple[float, float]]) -> float:
    total = reached = 0.0
    for since, until in sorted(periods):
        total += max(until - max(since, reached), 0.0)
        reached = max(reached, until)
    return total


def _within(periods: Iterable[Period], since: float, until: float) -> float:
    return _covered((max(start, since), min(end or until, until)) for start, end in periods)


def split_attempts(
    started_at: float, attempts: Sequence[AttemptTime], queues: Sequence[Period] = ()
) -> Iterator[AttemptSplit]:
    """Each attempt's time, counted from the end of the one before. `other` is left at 0."""
    trainings = [attempt.training for attempt in attempts]
    lost = repeats.lost_steps(trainings, [attempt.has_succeeded for attempt in attempts])
    reached, has_steps = started_at, any(training.began_at for training in trainings)
    for number, (until, training, stalls, _) in enumerate(attempts):
        spent = dict.fromkeys(TIME_CATEGORIES, 0.0)
        spent["hung"] = _within(stalls, reached, until)
        if began_at := training.began_at or (has_steps and until):
            idle_s = _within([*stalls, *queues], reached, began_at) + training.startup_compile_s
            spent["restart" if number else "startup"] = max(began_at - reached - idle_s, 0.0)
        spent["repeated"] = training.training_s * lost[number] / max(training.steps, 1)
        spent["training"] = training.training_s - spent["repeated"]
        spent["checkpoint"], spent["compile"] = training.checkpoint_s, training.compile_s
        reached = max(reached, until)
        yield spent


def split(
    started_at: float,
    ended_at: float,
    attempts: Sequence[AttemptTime],
    queues: Sequence[Period] = (),
) -> WallTime:
    """`queues` are the periods between two allocations."""
    parts = list(split_attempts(started_at, attempts, queues))
    spent = {name: sum(each[name] for each in parts) for name in TIME_CATEGORIES}
    spent["queued"] = _within(queues, started_at, ended_at)
    # Hosts' clocks differ, and a slow checkpoint can be called a hang. No second counts twice.
    left = wall = max(ended_at - started_at, 0.0)
    for name in (*_SUREST_FIRST, "restart", "startup"):
        spent[name] = min(max(spent[name], 0.0), left)
        left -= spent[name]
    spent["other"] = left
    has_steps = any(attempt.training.began_at for attempt in attempts)
    return WallTime(wall, spent["training"] / wall if has_steps and wall else None, spent)

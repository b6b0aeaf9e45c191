"""Where a job's wall time went, over all of its attempts."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import median
from typing import NamedTuple

from rankscope._base.names import TIME_CATEGORIES
from rankscope._model.evidence import Evidence
from rankscope._model.finding import Finding
from rankscope._model.nodes import Stall, Training
from rankscope._model.parts.timing import Timing


class RankTime(NamedTuple):
    """One rank's account of one attempt."""

    first_step_at: float
    """When its first step ended. The steps and the training that follow are counted from then."""
    steps: int
    training_s: float
    checkpoint_s: float


def training_of(ranks: Sequence[RankTime]) -> Training:
    """The least of the ranks' times: while one pauses, the rest count their wait as training."""
    if not ranks:
        return Training()
    most = max(rank.steps for rank in ranks)
    least = min(rank.training_s for rank in ranks if rank.steps >= 0.9 * most)
    one_step = least / max(most, 1)  # The rest of the first step is start-up.
    began_at = median(rank.first_step_at for rank in ranks) - one_step
    return Training(began_at, least + one_step, max(rank.checkpoint_s for rank in ranks))


def training_so_far(evidence: Evidence) -> Training:
    return training_of(
        [
            RankTime(timing.first_step_at, rank.steps - 1, timing.training_s, timing.checkpoint_s)
            for rank, timing in evidence.having(Timing)
            if timing.first_step_at
        ]
    )


class AttemptTime(NamedTuple):
    ended_at: float
    """The present, if the attempt is still running."""
    training: Training
    stalls: Sequence[Stall]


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


def split(started_at: float, ended_at: float, attempts: Sequence[AttemptTime]) -> WallTime:
    spent, reached = dict.fromkeys(TIME_CATEGORIES, 0.0), started_at
    has_steps = any(attempt.training.began_at for attempt in attempts)
    for number, (until, training, stalls) in enumerate(attempts):
        periods = [(max(since, reached), min(end or until, until)) for since, end in stalls]
        spent["hung"] += _covered(periods)
        if began_at := training.began_at or (has_steps and until):
            hung_before = _covered((since, min(end, began_at)) for since, end in periods)
            spent["restart" if number else "startup"] += began_at - reached - hung_before
        spent["training"] += training.training_s
        spent["checkpoint"] += training.checkpoint_s
        reached = max(reached, until)
    # Hosts' clocks differ, and a slow checkpoint can be called a hang. No second counts twice.
    left = wall = max(ended_at - started_at, 0.0)
    for name in ("hung", "training", "checkpoint", "restart", "startup"):
        spent[name] = min(max(spent[name], 0.0), left)
        left -= spent[name]
    spent["other"] = left
    goodput = spent["training"] / wall if has_steps and wall else None
    return WallTime(wall, goodput, spent)

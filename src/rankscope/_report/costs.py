"""What each cause has cost a job, and how often the job should save a checkpoint."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rankscope._diagnosis.goodput import AttemptSplit, AttemptTime
from rankscope._model.finding import Finding
from rankscope._report.attempts import AttemptSummary


@dataclass
class Cost:
    cause: str
    """The kind of a finding, the status of an attempt that has none, or a category of time."""
    times: int = 0
    """How many attempts it ended or slowed. For checkpoints, how many were saved."""
    lost_s: float = 0.0
    rank_hours: float = 0.0
    gpu_hours: float = 0.0


@dataclass
class CheckpointAdvice:
    interruptions: int
    between_interruptions_s: float
    save_s: float
    """How long training waits for one checkpoint."""
    saves_every_s: float
    best_every_s: float
    best_every_steps: int


def _cause_of(attempt: AttemptSummary) -> str:
    cause = attempt.verdict.cause
    if cause and attempt.status != "succeeded":
        return cause.kind
    return {"succeeded": "relaunch", "running": "rollback"}.get(attempt.status, attempt.status)


def _teardown_s(attempt: AttemptSummary) -> float:
    """From a failure to the attempt's end. A stall's time is in `hung` already."""
    cause = attempt.verdict.cause
    if not (cause and attempt.ended_at) or cause.is_stall or attempt.status == "succeeded":
        return 0.0
    return max(attempt.ended_at - max(cause.began_at, attempt.started_at), 0.0)


def _losses(
    attempts: Sequence[AttemptSummary],
    splits: Sequence[AttemptSplit],
    findings: Sequence[Finding],
) -> Iterator[tuple[str, int, float, AttemptSummary]]:
    """An attempt's end costs the steps that it loses, its stall or teardown, and a new start."""
    for index, (attempt, spent) in enumerate(zip(attempts, splits, strict=True)):
        if index == 0:
            yield "startup", 1, spent["startup"], attempt
        else:
            yield _cause_of(attempts[index - 1]), 0, spent["restart"], attempt
        if index < len(attempts) - 1 or attempt.status not in ("succeeded", "running"):
            lost_s = spent["repeated"] + spent["hung"] + _teardown_s(attempt)
            yield _cause_of(attempt), 1, lost_s, attempt
        else:
            yield "rollback", 1, spent["repeated"], attempt
            yield "long_pause", 1, spent["hung"], attempt
        yield "checkpoint", attempt.checkpoints, spent["checkpoint"], attempt
        yield "compile", 1, spent["compile"], attempt
        slowed: dict[str, float] = {}  # Ranks that are late together delay the job only once.
        for each in findings:
            if each.attempt == attempt.attempt and each.cost_s and not each.is_stall:
                slowed[each.kind] = max(slowed.get(each.kind, 0.0), each.cost_s)
        slowed.pop("recompilation", None)  # It is a part of `compile`.
        yield from ((kind, 1, cost_s, attempt) for kind, cost_s in slowed.items())


def costs(
    attempts: Sequence[AttemptSummary],
    splits: Sequence[AttemptSplit],
    findings: Sequence[Finding],
) -> list[Cost]:
    """The costliest first. The time in the queue is left out, since it holds no GPU."""
    # An attempt that was killed outright has left no word of its GPUs.
    gpus_a_rank = max((each.gpus / max(each.world_size, 1) for each in attempts), default=0)
    found: dict[str, Cost] = {}
    for cause, times, lost_s, attempt in _losses(attempts, splits, findings):
        cost, hours = found.setdefault(cause, Cost(cause)), lost_s * attempt.world_size / 3600
        cost.times += times
        cost.lost_s += lost_s
        cost.rank_hours += hours
        cost.gpu_hours += hours * gpus_a_rank
    return sorted((each for each in found.values() if each.lost_s), key=lambda each: -each.lost_s)


def checkpoint_advice(
    attempts: Sequence[AttemptSummary], times: Sequence[AttemptTime]
) -> CheckpointAdvice | None:
    """Young's interval: the root of twice the time of a save times that between interruptions."""
    trainings = [each.training for each in times]
    interruptions = sum(
        bool(training.steps) and attempt.status not in ("succeeded", "running")
        for attempt, training in zip(attempts, trainings, strict=True)
        if attempt is not attempts[-1] or attempt.status != "cancelled"
    )
    saves = sum(each.checkpoints for each in trainings)
    saving_s = sum(each.checkpoint_s for each in trainings)
    training_s = sum(each.training_s for each in trainings)
    if not (interruptions and saves and saving_s and training_s):
        return None
    between_s, save_s = (training_s + saving_s) / interruptions, saving_s / saves
    best_s = min(math.sqrt(2 * save_s * between_s), between_s)
    steps = max(round(best_s * sum(each.steps for each in trainings) / training_s), 1)
    return CheckpointAdvice(interruptions, between_s, save_s, training_s / saves, best_s, steps)

"""The parts of a whole job: its launches, and its trials."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise

from rankscope._base import names
from rankscope._diagnosis.repeats import steps_of
from rankscope._model.nodes import Training
from rankscope._report.attempts import AttemptSummary, NodeRecords


@dataclass
class LaunchSummary:
    """One `rankscope run` or `exec`. A job has a new one each time that it is requeued."""

    job_id: str | None
    """What its telemetry has as `job.id`."""
    started_at: float
    ended_at: float
    queued_s: float
    """How long the job had been without an allocation before it."""
    attempts: list[int]
    hosts: list[str]


@dataclass
class TrialSummary:
    attempt: int
    trial: int
    started_at: float
    first_step: int
    steps: int


def launches(nodes: Sequence[NodeRecords]) -> list[LaunchSummary]:
    by_id: dict[str | None, list[NodeRecords]] = {}
    for node in sorted(nodes, key=lambda each: each.records[0].time):
        by_id.setdefault(node.job_id, []).append(node)
    found = []
    for job_id, own in by_id.items():
        starts = (r for node in own for r in node.named(names.JOB_START))
        began = (r.attributes.get(names.LAUNCHED_AT, r.time) for r in starts)
        begun = {n for node in own for n in node.by_attempt if node.named(names.ATTEMPT_START, n)}
        found.append(
            LaunchSummary(
                job_id,
                min([own[0].records[0].time, *began]),
                max(node.last_heard for node in own),
                0.0,
                sorted(number for number in begun if number is not None),
                sorted({node.host for node in own}),
            )
        )
    for before, after in pairwise(found):
        if not by_id[after.job_id][0].origin.shares_allocation(by_id[before.job_id][0].origin):
            after.queued_s = max(after.started_at - before.ended_at, 0.0)
    return found


def note_steps(attempt: AttemptSummary, training: Training) -> None:
    attempt.training_at, attempt.checkpoints = training.began_at, training.checkpoints
    if found := list(steps_of(training)):
        # A distributed checkpoint's first, empty step comes before the range that resumes.
        first = found[len(found) > 1 and found[0].length == 1].range
        attempt.first_step, attempt.last_step = first.first_step, found[-1].end - 1
        attempt.trials = len({each.range.trial for each in found})
        attempt.steps_from = first.source or ("attempt" if attempt.attempt else "fresh")


def trials(attempt: AttemptSummary, training: Training) -> Iterator[TrialSummary]:
    """Nothing, if the attempt trained only one model."""
    found = sorted(steps_of(training), key=lambda each: each.range.trial)
    if not (found and found[-1].range.trial):
        return
    for trial, group in groupby(found, key=lambda each: each.range.trial):
        first, *more = group
        began_at = first.range.began_at or training.began_at or attempt.started_at
        steps = sum(each.length for each in (first, *more))
        yield TrialSummary(attempt.attempt, trial, began_at, first.range.first_step, steps)

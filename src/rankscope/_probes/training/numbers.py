"""Keeping the training's own number for each step, from whatever source tells it."""

import time
from collections.abc import Callable

from rankscope._base import names
from rankscope._base.job import identity
from rankscope._base.records import DEBUG, Attributes
from rankscope._model import codec
from rankscope._model.codec import replace
from rankscope._model.parts.progress import STRENGTHS, Numbering, Source, StepRange
from rankscope._telemetry.pipeline import Pipeline

_MAX_RANGES = 32

on_trainer_start: list[Callable[[int], None]] = []
"""When a framework's trainer starts, each is called with the number of its next step."""


def note_trainer_start(step: int) -> None:
    for tell in on_trainer_start:
        tell(int(step))


class StepNumbers:
    """The job's threads change it. `numbering` is only ever replaced, so any thread may read it."""

    def __init__(self) -> None:
        self.numbering = self._exported = Numbering()
        self._given: tuple[int, int] | None = None
        """The count and the number of the latest value that was put with `step=`."""

    @property
    def latest(self) -> StepRange:
        return self.numbering.ranges[-1]

    def _set(self, new: StepRange) -> None:
        self.numbering = Numbering(self.numbering.continued(new).ranges[-_MAX_RANGES:])
        self._given = None

    def resume(self, count: int, step: int, source: Source) -> None:
        """The job has restored a state, after which the step with this count has this number."""
        latest = self.latest
        if count > latest.first_count and step != self.numbering.number(count):
            self._set(StepRange(count, step, latest.trial, source, time.time()))
        elif count >= latest.first_count and STRENGTHS[source] >= STRENGTHS[latest.source]:
            self._set(replace(latest, first_step=step - count + latest.first_count, source=source))

    def begin_trial(self, count: int, began_at: float) -> None:
        latest, trial = self.latest, max(each.trial for each in self.numbering.ranges) + 1
        if latest.first_count == count:  # Its trainer has said where it resumes.
            self._set(replace(latest, trial=trial, began_at=began_at))
        else:
            self._set(StepRange(count, 0, trial, "", began_at))

    def return_to_trial(self, count: int, left_at: int, was_brief: bool) -> None:
        """The model that was left after `left_at` steps trains again. A brief break is no trial."""
        old = self.numbering
        back = StepRange(count, old.number(left_at - 1) + 1, old.trial_of(left_at - 1))
        if was_brief:
            self.numbering = Numbering(tuple(r for r in old.ranges if r.first_count < left_at))
        self._set(replace(back, began_at=time.time()))

    def note_given(self, count: int, step: int) -> None:
        """Believe `step=` once it has advanced as the steps did. It may count epochs or tokens."""
        latest, before = self.latest, self._given
        if latest.source == "given" or count < latest.first_count:
            return
        self._given = count, step
        if not before or before[0] == count or step - before[1] != count - before[0]:
            return
        first = step - count + latest.first_count
        # A number that starts again with each epoch must not overrule what a restored state said.
        is_sure = latest.source != "checkpoint" or identity.is_restart()
        if first >= (latest.first_step if is_sure else 0):
            self._set(replace(latest, first_step=first, source="given"))

    def export(self, pipeline: Pipeline, count: int) -> None:
        """Record the present step, and as an event the ranges that have changed."""
        numbering, before = self.numbering, self._exported.ranges
        if count:
            registry = pipeline.registry
            registry.record(names.STEP_CURRENT, "gauge", numbering.number(count), {}, "{step}")
            if len(numbering.ranges) > 1:
                registry.record(names.JOB_TRIAL, "gauge", self.latest.trial, {}, "{trial}")
        if numbering.ranges == before:
            return
        self._exported, last = numbering, numbering.ranges[-1]
        changed = [each for each in numbering.ranges if each not in before]
        # Ranges that were taken back begin where the last one that is kept has ended.
        kept = [each for each in numbering.ranges if each in before][-1:]
        facts: Attributes = {names.NUMBERING_JSON: codec.to_json([*kept, *changed])}
        facts |= {names.TRIAL: last.trial, names.STEP_NUMBER: last.first_step}
        body = f"trial {last.trial} goes on from step {last.first_step}"
        span = pipeline.tracer.current()
        pipeline.send_event(names.WORKER_STEPS, time.time_ns(), DEBUG, body, facts, span)

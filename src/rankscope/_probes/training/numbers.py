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

_MAX_RANGES, _MAX_OFFSETS = 32, 8

on_trainer_start: list[Callable[[int], None]] = []
"""When a framework's trainer starts, each is called with the number of its next step."""


def note_trainer_start(step: int) -> None:
    for tell in on_trainer_start:
        tell(int(step))


class StepNumbers:
    """The job's threads change it. `numbering` is only ever replaced, so any thread may read it."""

    def __init__(self) -> None:
        self.numbering = self._exported = Numbering()
        self._given_at, self._offsets = -1, set[int]()
        """The latest count at which `step=` was given, and each such number less that count."""
        self._steady: dict[int, int] = {}
        """For each offset given at the count before, the count since which it has held."""
        self._overruled = StepRange()
        """The range that `step=` has replaced."""
        self._without_given: StepRange | None = None

    @property
    def latest(self) -> StepRange:
        return self.numbering.ranges[-1]

    def _set(self, new: StepRange) -> None:
        self.numbering = Numbering(self.numbering.continued(new).ranges[-_MAX_RANGES:])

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
        if count != self._given_at:
            before, self._given_at = self._given_at, count
            self._steady = {each: self._steady.get(each, before) for each in self._offsets}
            self._offsets = set()
            # A count of epochs also advances by one, from an epoch's last step to the next.
            start = self.latest.first_count
            held = ((offset, max(since, start)) for offset, since in self._steady.items())
            if steady := {offset: since for offset, since in held if before - since >= 2}:
                self._judge_given(set(steady), steady[max(steady)], count - before)
        if len(self._offsets) < _MAX_OFFSETS:
            self._offsets.add(step - count)

    def _judge_given(self, offsets: set[int], since: int, interval: int) -> None:
        latest, offset = self.latest, max(offsets)
        own = latest.first_step - latest.first_count
        if latest is self._without_given:
            return
        if latest.source != "given":
            # A number that starts again with each epoch must not overrule a restored state.
            is_sure = latest.source != "checkpoint" or identity.is_restart()
            if latest.first_count + offset >= (latest.first_step if is_sure else 0):
                self._overruled = latest
                self._set(replace(latest, first_step=latest.first_count + offset, source="given"))
        elif own not in offsets and since + offset > interval:
            self._set(StepRange(since, since + offset, latest.trial, "given", time.time()))
        elif own not in offsets and self._overruled.first_count == latest.first_count:
            self._without_given = (
                self._overruled
            )  # It has started again: it counts within an epoch.
            self._set(self._overruled)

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

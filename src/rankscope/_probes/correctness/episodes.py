"""Runs of values that were not finite, and which of them are a mixed-precision job's routine."""

import math
import time
from bisect import bisect_right
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field, replace

from rankscope._model.parts.loss import Episode, NanSource, Weight, metric_bit

# This many bad values in a row are no skipped step. A scaler may overflow 16 times as it starts.
_LOSS_STREAK, _METRIC_STREAK = 8, 32
# If a bad step was skipped and run again, that shows within this many steps.
_HINDSIGHT = 2
_MAX_KEPT, _MAX_TRIALS = 64, 8


@dataclass(eq=False)
class _Tracked:
    metric: str | None
    value: float
    step: int
    was_finite: bool
    last_step: int
    streak: int = 0
    applied: bool = False
    """The optimizer stepped straight after such a loss."""
    finite_at: int | None = None
    began_at: float = field(default_factory=time.time)
    ended_at: float | None = None
    monotonic_start: float = field(default_factory=time.monotonic)
    source: NanSource | None = None
    gradient: "_Tracked | None" = None
    """The bad gradients of the step before, which spoilt the weights."""


class Episodes:
    """The job's threads call the `note_` methods, and the monitor thread calls `read`."""

    def __init__(self) -> None:
        self.has_scaler = False
        self.uneven_steps: deque[int] = deque(maxlen=_MAX_KEPT)
        """Those with more or fewer backward passes than the step before: one may be a skip."""
        self.loss: _Tracked | None = None
        self.gradient: _Tracked | None = None
        self.metrics = 0
        self._trial_starts = [0]
        self._open: dict[object, _Tracked] = {}
        self._finite: set[object] = set()
        self._closed: deque[_Tracked] = deque()
        self._first_passed: dict[tuple[bool, int], _Tracked] = {}

    def begin_trial(self, first_step: int) -> None:
        """What was not finite when the last trial ended stays with that trial."""
        self._trial_starts = [*self._trial_starts[1 - _MAX_TRIALS :], first_step]
        self._first_passed = {
            key: each for key, each in self._first_passed.items() if key[1] in self._trial_starts
        }
        if (episode := self.loss) and episode.step < first_step:
            self.loss, episode.applied = None, not self.has_scaler
            self._close(episode, first_step)

    def _trial_start(self, episode: _Tracked) -> int:
        starts = self._trial_starts
        return starts[max(bisect_right(starts, episode.step) - 1, 0)]

    def note_gradient(self, value: float, step: int, source: NanSource | None) -> None:
        """Called for each gradient that is not finite, and for those of the step after it."""
        episode = self.gradient
        if not math.isfinite(value):
            episode = self.gradient = episode or _Tracked(None, value, step, True, step)
            episode.last_step, episode.source = step, episode.source or source
        elif episode and step > episode.last_step:
            self.gradient = None

    def note_loss(self, value: float, step: int, source: NanSource | None = None) -> None:
        """Called for each loss that is not finite, and for every loss during an episode."""
        episode, is_finite = self.loss, math.isfinite(value)
        if episode is None:
            episode = self.loss = _Tracked(None, value, step, True, step, source=source)
            gradient = self.gradient  # A scaler keeps a bad one from the weights.
            if gradient and gradient.step < step <= gradient.last_step + 1 and not self.has_scaler:
                episode.gradient = replace(gradient, step=step - 1)
        episode.applied |= episode.streak > 0 and step > episode.last_step and not self.has_scaler
        if not is_finite:
            episode.streak, episode.last_step = episode.streak + 1, step
        # Accumulated gradients spoil the weights only at the step's end, and a scaler's never.
        elif step > episode.last_step or self.has_scaler:
            self.loss = None
            self._close(episode, step)
        else:
            episode.streak = 0

    def note_metric(self, series: object, name: str, value: float, step: int) -> None:
        """Called for a series' first value, each that is not finite, and the next that is."""
        self.metrics |= metric_bit(name)
        episode = self._open.get(series)
        if math.isfinite(value):
            self._finite.add(series)
            if episode and self._open.pop(series, None):
                self._close(episode, step)
            return
        was_finite = series in self._finite
        # An infinity from the start is a bound, such as the best loss so far.
        if episode is None and (was_finite or math.isnan(value)) and len(self._open) < _MAX_KEPT:
            episode = self._open[series] = _Tracked(name, value, step, was_finite, step)
        if episode:
            episode.streak, episode.last_step = episode.streak + 1, step

    def _close(self, episode: _Tracked, step: int) -> None:
        episode.ended_at, episode.finite_at = time.time(), step
        if episode.was_finite and len(self._closed) < _MAX_KEPT:  # A leading NaN is a placeholder.
            self._closed.append(episode)

    def read(self, steps_done: int, has_trained: bool) -> list[Episode]:
        def weigh(episode: _Tracked) -> Weight:
            if episode.metric is None and episode.finite_at is None:
                return self._weigh_open_loss(episode, steps_done)
            return self._weigh(episode, steps_done, has_trained)

        for episode in list(self._closed):
            if (weight := weigh(episode)) == "serious":
                self._first_passed.setdefault(
                    (episode.metric is None, self._trial_start(episode)), episode
                )
            if weight != "unsettled":
                with suppress(ValueError):  # At exit, two threads may get here.
                    self._closed.remove(episode)
        weighed: list[tuple[_Tracked, Weight]] = [
            (each, "serious") for each in list(self._first_passed.values())
        ]
        current = [self.loss, *list(self._closed), *list(self._open.values())]
        weighed += [(each, weigh(each)) for each in current if each]
        chosen: dict[tuple[bool, bool, int], Episode] = {}
        for each, weight in sorted(weighed, key=lambda pair: (pair[1] == "routine", pair[0].step)):
            is_last_word = each.finite_at is None and each.was_finite
            if weight != "routine" or is_last_word:
                key = each.metric is None, each.finite_at is None, self._trial_start(each)
                chosen.setdefault(key, _described(each, weight, bool(steps_done)))
        return [*chosen.values(), *self._gradient_alone()]

    def _gradient_alone(self) -> list[Episode]:
        """The job skips these steps, or has just stopped at one, and so its loss is finite."""
        if (episode := self.gradient) is None or self.loss:
            return []
        is_long = episode.last_step - episode.step >= _METRIC_STREAK
        if self.has_scaler and not is_long:
            return []
        found = _described(episode, "serious" if is_long else "routine", has_steps=True)
        found.in_gradient, found.reached_loss = True, False
        return [found]

    def _weigh_open_loss(self, episode: _Tracked, steps_done: int) -> Weight:
        if episode.streak >= _LOSS_STREAK or (episode.applied and episode.last_step > episode.step):
            return "serious"
        is_applied = episode.streak and steps_done > episode.last_step and not self.has_scaler
        return "unsettled" if is_applied else "routine"

    def _weigh(self, episode: _Tracked, steps_done: int, has_trained: bool) -> Weight:
        is_long = episode.streak >= (_METRIC_STREAK if episode.metric else _LOSS_STREAK)
        is_long |= episode.last_step - episode.step >= _METRIC_STREAK  # It is seldom recorded.
        if not (is_long or episode.applied):
            near = range(episode.step - 1, episode.step + _HINDSIGHT + 1)
            is_untaken = has_trained and steps_done <= episode.step
            if self.has_scaler or is_untaken or any(s in near for s in list(self.uneven_steps)):
                return "routine"
            if has_trained and steps_done <= episode.step + _HINDSIGHT:
                return "unsettled"
        # A series that starts as NaN may be a placeholder, unless the scaler skips every step.
        is_stuck = self.has_scaler and steps_done <= episode.step + 1
        return "serious" if episode.was_finite or is_stuck else "unsettled"


def _described(episode: _Tracked, weight: Weight, has_steps: bool) -> Episode:
    origin = episode.gradient or episode
    return Episode(
        metric=episode.metric,
        value=str(origin.value),
        step=origin.step if has_steps else None,
        age_s=round(time.monotonic() - episode.monotonic_start, 1),
        began_at=origin.began_at,
        finite_at=episode.finite_at,
        ended_at=episode.ended_at,
        weight=weight,
        in_gradient=origin is not episode,
        source=origin.source,
    )

"""Judging each step's loss against the steps before it. This runs on the monitor's thread."""

import math
import time
from collections import deque
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from rankscope._model.codec import replace
from rankscope._model.parts.spikes import Spike, Spikes
from rankscope._probes.correctness.loss import Losses
from rankscope._probes.probe import Moment, Probe

_BLOCK = 16
"""The course is brought up to date after this many steps, and lags behind by as many."""
_WARM_UP_BLOCKS, _RECENT_BLOCKS, _REMEMBERED_BLOCKS = 2, 4, 64
# A spike rises this many times higher above the level than noise has.
_OVER_NOISE = 3
# It also raises the loss by this share, and by this share of the loss at the end of the warm-up,
# so that the jitter of a loss that has converged to nearly zero does not count.
_MIN_RISE, _MIN_RISE_OF_FIRST = 0.2, 0.02
_CALM_STEPS = 5
_GIVE_UP_STEPS = 1000
# A loss this large that doubles has been multiplied by a growing loss scale.
_SCALED = 128
_MAX_KEPT = 4


class _Point(NamedTuple):
    step: int
    loss: float
    time: float


class Course:
    """One model's losses, one for each step."""

    def __init__(self) -> None:
        self.spike: Spike | None = None
        """The one that is going on."""
        self._points: list[_Point] = []
        self._level: float | None = None
        self._first_level = 0.0
        self._rises: deque[tuple[float, float]] = deque(maxlen=_REMEMBERED_BLOCKS)
        """For each block, the largest rise above the level, also as a share of the level."""
        self._noise, self._limit = 0.0, math.inf
        self._calm: list[_Point] = []

    def add(self, point: _Point) -> Spike | None:
        """Returns a spike that begins with this point."""
        if self.spike:
            self._follow(self.spike, point)
        elif point.loss > self._limit:
            return self._begin(point)
        else:
            self._points.append(point)
            if len(self._points) >= 2 * _BLOCK:
                self._learn([each.loss for each in self._points[:_BLOCK]])
                del self._points[:_BLOCK]
        return None

    def _learn(self, block: list[float]) -> None:
        """A block's noise is its highest loss over the level before it, or its largest jump."""
        level, jump = median(block), max(b - a for a, b in pairwise(block))
        before = max(block) if self._level is None else self._level
        self._note_rise(max(max(block) - before, jump, 0.0), min(before, level, key=abs))
        self._level = level
        if len(self._rises) <= _WARM_UP_BLOCKS:
            self._first_level = level
        if len(self._rises) >= _WARM_UP_BLOCKS:
            self._set_limit(level)

    def _note_rise(self, rise: float, level: float) -> None:
        self._rises.append((rise, rise / max(abs(level), 1e-12)))

    def _set_limit(self, level: float) -> None:
        """Noise shrinks with the loss, so older rises count only as shares of their level."""
        recent = max(rise for rise, _ in list(self._rises)[-_RECENT_BLOCKS:])
        self._noise = max(recent, max(share for _, share in self._rises) * abs(level))
        least = max(_MIN_RISE * abs(level), _MIN_RISE_OF_FIRST * abs(self._first_level), 1e-12)
        self._limit = level + max(_OVER_NOISE * self._noise, least)

    def _begin(self, point: _Point) -> Spike | None:
        assert self._level is not None
        if self._level >= _SCALED and 1.5 < point.loss / self._level < 2.5:
            self._start_again()
            return None
        first = point
        for each in reversed(self._points):  # It may have been climbing for some steps.
            if each.loss <= (self._level + self._limit) / 2:
                break
            first = each
        losses = self._level, self._noise, first.loss, point.loss
        self.spike = Spike(first.step, first.time, *losses)
        self._calm = []
        return self.spike

    def _follow(self, spike: Spike, point: _Point) -> None:
        spike.peak = max(spike.peak, point.loss)
        spike.steps_high += point.loss > self._limit
        self._calm = [*self._calm, point] if point.loss <= (spike.level + self._limit) / 2 else []
        if len(self._calm) >= _CALM_STEPS:
            spike.ended_at, spike.recovered_at = self._calm[0].time, self._calm[0].step
            self.spike, self._points = None, self._calm
            self._note_rise(
                spike.peak - spike.level, spike.level
            )  # One that recurs is reported once.
            self._set_limit(spike.level)
        elif point.step - spike.step >= _GIVE_UP_STEPS:
            self._start_again()

    def _start_again(self) -> None:
        self.spike, self._points, self._level, self._limit = None, [], None, math.inf
        self._rises.clear()


class SpikeProbe(Probe):
    name = "spikes"

    def __init__(self) -> None:
        self._course = Course()
        self._spikes: deque[Spike] = deque(maxlen=_MAX_KEPT)
        self._trial_starts: deque[int] = deque()
        self._step, self._losses, self._passes = -1, list[float](), 0
        self._judged: int | None = None
        self._read_at = time.time()

    def on_trial(self, first_step: int) -> None:
        self._trial_starts.append(first_step)

    def on_losses(self, losses: Losses) -> None:
        """Their times are spread evenly over the time since the last call."""
        since, self._read_at = self._read_at, time.time()
        for index, (step, loss) in enumerate(losses):
            if step != self._step:
                self._judge(since + (self._read_at - since) * index / len(losses))
                self._step = step
            self._losses.append(loss)

    def read(self, moment: Moment) -> Spikes | None:
        if self._judged is None:
            return None
        return Spikes(self._judged, [replace(each) for each in self._spikes])

    def _judge(self, at: float) -> None:
        """A step whose number of passes has changed is skipped, as its losses may be scaled."""
        losses, self._losses = self._losses, []
        is_usual, self._passes = len(losses) == self._passes, len(losses)
        while self._trial_starts and self._trial_starts[0] <= self._step:
            self._trial_starts.popleft()
            self._course = Course()
        if not losses:
            return
        self._judged, point = self._step, _Point(self._step, sum(losses) / len(losses), at)
        if is_usual and math.isfinite(point.loss) and (spike := self._course.add(point)):
            self._spikes.append(spike)

"""A rank's recent steps, summed up for the detectors over windows of several lengths."""

import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from itertools import groupby
from statistics import median
from typing import NamedTuple

from rankscope._model.codec import replace
from rankscope._model.parts.timing import (
    PhaseTimes,
    SlowerSteps,
    StepTotals,
    Stretch,
    TypicalStep,
)
from rankscope._probes.timing.split import StepGroup, phase_of
from rankscope._probes.timing.tracker import BACKWARD, OTHER

_WARM_UP_STEPS = 3
_WINDOW_S, _WINDOW_STEPS = 0.35, 2  # The tracker's queue is read every half second.
# Each scale merges this many basic windows into one. The first is dropped after `_YOUNG` windows.
_SCALES = (1, 4, 32)
_KEPT, _YOUNG = 12, 24
_NOISE_MEMORY = 100
_MAX_FUNCTIONS = 8
_BASELINE_WINDOWS, _SLOWER = 8, 1.25


class SampledTotals(NamedTuple):
    """Running totals that are read at the end of each window, and not with each step."""

    at: float
    collecting_s: float
    cpu_wait_s: float
    loader_samples: int
    loader_busy: float
    functions: dict[str, float]


class _StepWindow(NamedTuple):
    """The sums over some consecutive steps. `own` has each phase's time, without the waiting."""

    steps: float
    wall_s: float
    waiting_s: float
    own: Sequence[float]

    @staticmethod
    def of(group: StepGroup, pause_s: float) -> "_StepWindow":
        """The untimed steps before the group are assumed to have been like its own."""
        scale, wall = 1 + group.skipped / len(group.seconds), sum(group.seconds)
        own = [scale * each for each in group.own_s]
        own[OTHER] -= scale * pause_s
        waiting = scale * (wall - sum(group.own_s))
        return _StepWindow(len(group.seconds) + group.skipped, scale * wall, waiting, own)

    @staticmethod
    def merge(windows: "Sequence[_StepWindow]") -> "_StepWindow":
        *sums, own = zip(*windows, strict=True)
        steps, wall, waiting = map(sum, sums)
        return _StepWindow(steps, wall, waiting, list(map(sum, zip(*own, strict=True))))

    @property
    def own_s(self) -> float:
        return sum(self.own) / self.steps


class _Scale:
    """The latest windows of one length."""

    def __init__(self, size: int, counters: SampledTotals, totals: StepTotals) -> None:
        self.stretch: Stretch | None = None
        self.edges = deque([totals], maxlen=_KEPT + 1)
        self._size, self._open = size, list[_StepWindow]()
        self._windows: deque[_StepWindow] = deque(maxlen=_KEPT)
        self._counters = deque([counters], maxlen=_KEPT + 1)
        self._variance, self._changes = 0.0, 0

    def add(
        self, shortest: _StepWindow, read: Callable[[], SampledTotals], totals: StepTotals
    ) -> None:
        self._open.append(shortest)
        if len(self._open) < self._size:
            return
        window, self._open = _StepWindow.merge(self._open), []
        # Noise is measured between neighbouring windows, so that a lasting change adds little.
        if self._windows:
            self._changes = min(self._changes + 1, _NOISE_MEMORY)
            change = (window.own_s - self._windows[-1].own_s) ** 2 / 2
            self._variance += (change - self._variance) / self._changes
        self._windows.append(window)
        self._counters.append(read())
        self.edges.append(totals)
        self.stretch = self._sum_up()

    def _sum_up(self) -> Stretch:
        whole, first, last = _StepWindow.merge(self._windows), self._counters[0], self._counters[-1]
        period = whole.wall_s / whole.steps
        per_step = period / max(last.at - first.at, 1e-9)
        spent = {name: s - first.functions.get(name, 0.0) for name, s in last.functions.items()}
        costliest = sorted(spent, key=spent.__getitem__, reverse=True)[:_MAX_FUNCTIONS]
        samples = last.loader_samples - first.loader_samples
        busy = (last.loader_busy - first.loader_busy) / samples if samples else None
        doubt = math.sqrt(max(busy * (1 - busy), 0) / samples + samples**-2) if busy else 0.0
        return Stretch(
            own_s=[round(window.own_s, 6) for window in self._windows],
            noise_s=round(math.sqrt(self._variance), 6),
            steps=int(whole.steps),
            period_s=round(period, 6),
            phases_s=PhaseTimes(*(round(each / whole.steps, 6) for each in whole.own)),
            waiting_s=round(whole.waiting_s / whole.steps, 6),
            collecting_s=round((last.collecting_s - first.collecting_s) * per_step, 6),
            cpu_wait_s=round((last.cpu_wait_s - first.cpu_wait_s) * per_step, 6),
            loader_s=None if busy is None else round(busy * period, 6),
            loader_error_s=round(2 * doubt * period, 6),
            functions={name: round(spent[name] * per_step, 6) for name in costliest},
        )


class _Trend:
    """The best pace so far, and how long steps have been slower. It uses medians to skip pauses."""

    def __init__(self) -> None:
        self._recent: deque[list[float]] = deque(maxlen=_BASELINE_WINDOWS)
        self._best: list[float] | None = None
        self._since, self._slow_s, self._quick = 0.0, 0.0, 0

    def add(self, window: _StepWindow, typical_s: float) -> None:
        parts = (*window.own, window.waiting_s)
        self._recent.append([typical_s, *(each / window.steps for each in parts)])
        if self._best and typical_s >= _SLOWER * self._best[0]:
            self._since = self._since if self._slow_s else time.time() - window.wall_s
            self._slow_s, self._quick = self._slow_s + window.wall_s, 0
            return
        self._quick += 1
        self._slow_s *= self._quick < 2
        is_full = len(self._recent) == _BASELINE_WINDOWS
        if is_full and (not self._best or typical_s < self._best[0]):
            self._best = min(self._typical(), self._best or [math.inf])

    def _typical(self) -> list[float]:
        return [round(median(each), 6) for each in zip(*self._recent, strict=True)]

    def slowdown(self) -> SlowerSteps | None:
        if not (self._best and self._slow_s):
            return None
        lasted, now = round(self._slow_s, 1), self._typical()
        return SlowerSteps(self._since, lasted, TypicalStep(*self._best), TypicalStep(*now))


class RecentSteps:
    def __init__(self, read: Callable[[], SampledTotals]) -> None:
        self.steps, self.own_s, self.passes = 0, 0.0, 0
        self.trend = _Trend()
        self._read = read
        self._warm_up, self._windows = _WARM_UP_STEPS, 0
        self._scales: dict[int, _Scale] = {}
        self._open: list[_StepWindow] = []
        self._lengths: list[float] = []
        self._open_s = 0.0
        self._all_steps = 1  # The first step has no duration, and is never added.
        self._elapsed_s = self._stepped_at = 0.0

    def afresh(self) -> "RecentSteps":
        """For a new trial, whose steps are not compared with the earlier ones. Totals go on."""
        new = RecentSteps(self._read)
        new.steps, new.own_s = self.steps, self.own_s
        new._all_steps, new._elapsed_s = self._all_steps, self._elapsed_s
        return new

    def _totals(self) -> StepTotals:
        return StepTotals(self._all_steps, round(self._elapsed_s, 2), round(self.own_s, 5))

    def add(self, group: StepGroup, pause_s: float) -> None:
        part, self._stepped_at = _StepWindow.of(group, pause_s), time.time()
        self._all_steps += int(part.steps)
        self._elapsed_s += part.wall_s
        if self._warm_up > 0:
            self._warm_up -= len(group.seconds)
            self._scales = {size: _Scale(size, self._read(), self._totals()) for size in _SCALES}
            return
        self._open.append(part)
        self.passes = [phase for phase, _ in groupby(map(phase_of, group.states))].count(BACKWARD)
        self._lengths += group.seconds
        self._open_s += part.wall_s
        self.steps += int(part.steps)
        self.own_s += sum(part.own)

    def close_window(self) -> None:
        """End the window if it is long enough. Add the latest steps first, to match the totals."""
        if self._open_s < _WINDOW_S or len(self._lengths) < _WINDOW_STEPS:
            return
        window = _StepWindow.merge(self._open)
        self.trend.add(window, median(self._lengths))
        self._open, self._lengths, self._open_s = [], [], 0.0
        self._windows += 1
        for scale in self._scales.values():
            scale.add(window, self._read, self._totals())
        if self._windows == _YOUNG:
            del self._scales[1]

    @property
    def is_young(self) -> bool:
        return self._windows < _YOUNG

    def stretches(self) -> dict[int, Stretch]:
        latest, at = self._totals(), round(self._stepped_at, 2)
        return {
            size: replace(scale.stretch, totals=[*scale.edges, latest], totals_at=at)
            for size, scale in self._scales.items()
            if scale.stretch
        }

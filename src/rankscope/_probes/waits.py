"""The share of its time that a worker spends inside collectives, from samples at random moments."""

from collections import deque
from collections.abc import Callable
from statistics import median
from typing import NamedTuple

from rankscope._base import stacks
from rankscope._base.status import WINDOW_SAMPLES, Pace
from rankscope._probes.collectives import FlightRecorder
from rankscope._probes.probe import Moment, Probe
from rankscope._probes.stack import may_wait
from rankscope._probes.steps import Steps

_MAX_WINDOWS = 12
_EARLY_SAMPLES = 1_000
_WINDOW_STEPS = 3
# A step this many times longer than usual holds a checkpoint or an evaluation, and is left out.
_PAUSE_FACTOR = 2.5
_MAX_FUNCTIONS = 8


class _Tally:
    def __init__(self) -> None:
        self.samples = self.steps = 0
        self.seconds = self.waited = 0.0


class _Window(NamedTuple):
    tally: _Tally
    step: int
    spent: dict[str, float]


class Waits(Probe):
    name = "pace"

    def __init__(
        self,
        recorder: FlightRecorder,
        steps: Steps,
        spent_by_function: Callable[[], dict[str, float]],
    ) -> None:
        self._recorder, self._steps = recorder, steps
        self._waiting: bool | None = None
        self._samples = 0
        self._changed = (0, 0.0)
        self._spent_by_function = spent_by_function
        self._windows: deque[_Window] = deque(maxlen=_MAX_WINDOWS)
        self._lengths: deque[float] = deque(maxlen=15)
        self._window, self._step_tally = _Tally(), _Tally()
        self._step: int | None = None

    def is_waiting(self) -> bool:
        return bool(self._waiting)

    def is_early(self) -> bool:
        """Whether collectives have begun, and are still being sampled densely."""
        return (
            self._waiting is not None and self._samples < _EARLY_SAMPLES and self._changed[1] < 60
        )

    def sample(self, slept: float, elapsed: float) -> None:
        counters = self._recorder.counters()
        if counters.pending is None:
            return
        # After two of gloo's collectives end out of order, its counters show one as pending.
        self._waiting = counters.pending and (
            self._recorder.on_device or may_wait(stacks.main_frame())
        )
        total, quiet = self._changed
        self._changed = (counters.total, quiet + elapsed if counters.total == total else 0.0)
        self._samples += bool(self._steps.count) or self._changed[1] < 1
        self._add(self._steps.count or counters.default_group, self._waiting, slept, elapsed)

    def _add(self, step: int, waiting: bool, slept: float, elapsed: float) -> None:
        """Time beyond `slept` went to waiting for the GIL, which a blocked collective gives up."""
        if step != self._step:
            if self._step is not None and step > self._step:
                self._end_step(step - self._step, step, slept)
            self._step, self._step_tally = step, _Tally()
        tally = self._step_tally
        tally.samples += 1
        tally.seconds += elapsed
        tally.waited += min(elapsed, 2 * slept) * waiting

    def _end_step(self, steps: int, step: int, resolution: float) -> None:
        tally, window = self._step_tally, self._window
        usual = median(self._lengths) if len(self._lengths) >= _WINDOW_STEPS else None
        self._lengths.append(tally.seconds)
        if usual is None or tally.seconds > _PAUSE_FACTOR * usual + 2 * resolution:
            return
        window.samples += tally.samples
        window.seconds += tally.seconds
        window.waited += tally.waited
        window.steps += steps
        if window.samples >= WINDOW_SAMPLES and window.steps >= _WINDOW_STEPS:
            self._windows.append(_Window(window, step, self._spent_by_function()))
            self._window = _Tally()

    def read(self, moment: Moment) -> Pace | None:
        windows = list(self._windows)
        if not windows:
            return None
        shares = [round(window.tally.waited / window.tally.seconds, 3) for window in windows]
        step_s = sum(w.tally.seconds for w in windows) / sum(w.tally.steps for w in windows)
        first, last = windows[0], windows[-1]
        per_step = {
            name: round((spent - first.spent.get(name, 0.0)) / (last.step - first.step), 6)
            for name, spent in (last.spent if last.step > first.step else {}).items()
        }
        costliest = sorted(per_step, key=per_step.__getitem__, reverse=True)[:_MAX_FUNCTIONS]
        functions = {name: per_step[name] for name in costliest}
        return {"shares": shares, "step_s": step_s, "functions": functions}

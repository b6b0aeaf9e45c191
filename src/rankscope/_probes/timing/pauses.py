"""Separating the time spent training from the pauses that fall inside a step."""

from collections import deque
from statistics import median
from typing import NamedTuple

from rankscope._probes.timing.split import LONG_STEP_S, StepGroup
from rankscope._probes.timing.tracker import OTHER

# A long and rare interval in no phase is taken for a checkpoint or an evaluation that we missed.
_PAUSE_FACTOR, _RARE_STEPS = 2.5, 12
# A step this long contains a stall or a peer's pause, whichever phase the time went to.
_MIN_STALL_S, _STALL_FACTOR = 2.0, 10
_REMEMBERED = 15


class TimeSplit(NamedTuple):
    pause_s: float
    """The time for which this rank paused by its own choice."""
    training_s: float


class Pauses:
    def __init__(self) -> None:
        self.usual_s = 0.0
        self._lengths: deque[float] = deque(maxlen=_REMEMBERED)
        self._steps, self._paused_at = 0, -_RARE_STEPS

    def judge(self, group: StepGroup, collecting_s: float) -> TimeSplit:
        seconds, pause = sum(group.seconds), group.pause_s
        usual = self.usual_s or seconds
        self._steps += len(group.seconds)
        self._lengths.extend(group.seconds[-_REMEMBERED:])
        self.usual_s = median(self._lengths)
        if group.seconds[0] < LONG_STEP_S:
            return TimeSplit(pause, seconds - pause)
        if group.own_s[OTHER] - pause - collecting_s > max(LONG_STEP_S, _PAUSE_FACTOR * usual):
            if self._steps - self._paused_at >= _RARE_STEPS:
                pause = min(seconds - usual, group.own_s[OTHER])
            self._paused_at = self._steps
        rest = seconds - pause
        is_stall = rest > usual + _MIN_STALL_S and rest > _STALL_FACTOR * usual
        return TimeSplit(pause, usual if is_stall else rest)

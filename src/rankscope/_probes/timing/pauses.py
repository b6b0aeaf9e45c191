"""Telling training from the pauses that fall inside a step."""

from collections import deque
from statistics import median

from rankscope._probes.timing.split import LONG_STEP_S, StepGroup
from rankscope._probes.timing.tracker import OTHER

# Long, rare and in no phase: a checkpoint or an evaluation by means that we do not know.
_PAUSE_FACTOR, _RARE_STEPS = 2.5, 12
# Whatever its phase, so long a step holds a stall, or a peer's pause.
_MIN_STALL_S, _STALL_FACTOR = 2.0, 10
_REMEMBERED = 15


class Pauses:
    def __init__(self) -> None:
        self.usual_s = 0.0
        self._lengths: deque[float] = deque(maxlen=_REMEMBERED)
        self._steps, self._paused_at = 0, -_RARE_STEPS

    def judge(self, run: StepGroup, collecting_s: float) -> tuple[float, float]:
        """The seconds for which this rank chose to pause, and those for which it trained."""
        seconds, pause = sum(run.seconds), run.pause_s
        usual = self.usual_s or seconds
        self._steps += len(run.seconds)
        self._lengths.extend(run.seconds[-_REMEMBERED:])
        self.usual_s = median(self._lengths)
        if run.seconds[0] < LONG_STEP_S:
            return pause, seconds - pause
        if run.own_s[OTHER] - pause - collecting_s > max(LONG_STEP_S, _PAUSE_FACTOR * usual):
            if self._steps - self._paused_at >= _RARE_STEPS:
                pause = min(seconds - usual, run.own_s[OTHER])
            self._paused_at = self._steps
        rest = seconds - pause
        is_stall = rest > usual + _MIN_STALL_S and rest > _STALL_FACTOR * usual
        return pause, usual if is_stall else rest

"""Telling training from the pauses that fall inside a step."""

from collections import deque
from statistics import median

from rankscope._probes.timing.marks import OTHER
from rankscope._probes.timing.split import Step

# Long, rare and in no phase: a checkpoint or an evaluation by means that we do not know.
_MIN_PAUSE_S, _PAUSE_FACTOR, _RARE_STEPS = 0.5, 2.5, 12
# Whatever its phase, so long a step holds a stall, or a peer's pause.
_MIN_STALL_S, _STALL_FACTOR = 2.0, 10


class Pauses:
    def __init__(self) -> None:
        self.usual_s = 0.0
        self._lengths: deque[float] = deque(maxlen=15)
        self._steps, self._paused_at = 0, -_RARE_STEPS

    def judge(self, step: Step) -> tuple[float, float]:
        """The seconds for which this rank chose to pause, and those for which it trained."""
        usual, pause = self.usual_s or step.seconds, step.pause_s
        self._steps += 1
        self._lengths.append(step.seconds - pause)
        if self._steps < 8 or not self._steps % 8:
            self.usual_s = median(self._lengths)
        unexplained = step.own[OTHER] - pause - step.collecting_s
        if unexplained > _MIN_PAUSE_S and unexplained > _PAUSE_FACTOR * usual:
            if self._steps - self._paused_at >= _RARE_STEPS:
                pause = min(step.seconds - usual, step.own[OTHER])
            self._paused_at = self._steps
        rest = step.seconds - pause
        is_stall = rest > usual + _MIN_STALL_S and rest > _STALL_FACTOR * usual
        return pause, usual if is_stall else rest

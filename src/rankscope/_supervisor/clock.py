"""The time by which a supervisor judges how long its workers and other nodes have been idle."""

import threading
from typing import Protocol

from rankscope._model import messages

# How much longer than planned a busy host may take to run the supervisor again.
_SLACK_S = 2.0


class Clock(Protocol):
    def monotonic(self) -> float: ...

    def time(self) -> float: ...


class RunningClock:
    """Its monotonic time leaves out any time in which this process did not run.

    A scheduler that suspends a job stops the supervisor too. Nobody was idle in that time.
    """

    def __init__(self, real: Clock, read_every_s: float) -> None:
        self._real, self._longest_gap = real, read_every_s + _SLACK_S
        self._last, self._left_out = real.monotonic(), 0.0
        self._lock = threading.RLock()

    def monotonic(self) -> float:
        with self._lock:
            now = self._real.monotonic()
            if (gap := now - self._last) > self._longest_gap:
                self._left_out += gap - messages.INTERVAL_S
            self._last = now
            return now - self._left_out

    def time(self) -> float:
        return self._real.time()

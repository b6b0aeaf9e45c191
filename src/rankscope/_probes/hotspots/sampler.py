"""A thread that wakes at random moments, and gets the GIL at once.

A thread that asks for the GIL normally gets it where the job next releases it, or else after 5 ms.
Python code that runs for less than that would be charged to the torch call that follows it. So the
sampler wakes a little early, and shortens the interpreter's switch interval until its moment.
"""

import os
import random
import sys
import time
from collections.abc import Callable
from typing import Any

from rankscope._base.errors import Guard
from rankscope._base.interpreter import patching
from rankscope._base.system.threads import start_thread

# The first samples come quickly, so that a short job has a profile too. Then the rate falls.
_QUICKEST_S, _QUICK_SAMPLES, _SLOWEST_S = 0.04, 250, 0.25
_EARLY_S = 0.006
_SHORT_SWITCH_S = 47e-6  # No job would choose this value, so it can be told from the job's.
# A longer delay is more likely a suspended process than a call that held the GIL.
_MAX_DELAY_S = 10.0

_get_interval, _set_interval = sys.getswitchinterval, sys.setswitchinterval
_jobs_interval = _get_interval()


def _is_shortened() -> bool:
    return abs(_get_interval() - _SHORT_SWITCH_S) < 1.5e-6  # It is kept in whole microseconds.


def _shorten() -> None:
    global _jobs_interval
    if not _is_shortened():
        _jobs_interval = _get_interval()
    if _jobs_interval > _SHORT_SWITCH_S:
        _set_interval(_SHORT_SWITCH_S)


def _restore() -> None:
    if _is_shortened():  # Otherwise the job has set its own in the meantime.
        _set_interval(_jobs_interval + 1e-7)


def _as_the_job_set_it(original: Any) -> float:
    found: float = original()
    return _jobs_interval if abs(found - _SHORT_SWITCH_S) < 1.5e-6 else found


os.register_at_fork(after_in_child=_restore)


class Sampler:
    def __init__(self, take: Callable[[float], None], taken: float = 0, among: int = 1) -> None:
        """`take` gets the seconds that its sample stands for. `among` samplers share one rate."""
        self.taken = taken
        self._take, self._among, self._is_stopped = take, among, False
        patching.wrap_builtin(sys, "getswitchinterval", _as_the_job_set_it)
        start_thread("sampler", self._run)

    def hurry(self) -> None:
        """Take more samples for a while, as something has changed."""
        self.taken = min(self.taken, _QUICK_SAMPLES)

    def stop(self) -> None:
        self._is_stopped = True

    def _interval_s(self) -> float:
        slowed = _QUICKEST_S * max(self.taken / _QUICK_SAMPLES, 1) ** 2
        return min(slowed, _SLOWEST_S) * self._among

    def _run(self) -> None:
        # The first wait may be short, or the start of a loader's worker would never be seen.
        jitter, least, guard = random.Random(), 0.0, Guard("sampling the stack")
        while not self._is_stopped:
            interval_s = self._interval_s()
            due = time.monotonic() + interval_s * (least + jitter.random())
            time.sleep(max(due - _EARLY_S - time.monotonic(), 0))
            if (left_s := due - time.monotonic()) > 0:
                _shorten()
                time.sleep(left_s)
                _restore()
            # A call that holds the GIL delays the sample, which then stands for that time too.
            delay_s = min(max(time.monotonic() - due, 0.0), _MAX_DELAY_S)
            with guard:
                self._take(interval_s + delay_s)
            self.taken, least = self.taken + self._among, 0.5

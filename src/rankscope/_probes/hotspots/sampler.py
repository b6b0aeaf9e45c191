"""A thread that wakes at random moments, and gets the GIL at once.

A thread that asks for the GIL normally gets it where the job next releases it, or else after 5 ms.
Python code that runs for less than that would be charged to the torch call that follows it. So in
a job that often holds on to the GIL, the sampler wakes a little early, and shortens the
interpreter's switch interval until its moment.
"""

import os
import random
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from rankscope._base.errors import Guard
from rankscope._base.interpreter import patching
from rankscope._base.system.threads import start_thread

_QUICKEST_S, _SLOWEST_S = 0.04, 0.4
_EARLY_S = 0.006
_HELD_S, _OFTEN_HELD, _REMEMBERED = 0.0005, 0.04, 32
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


class Schedule(NamedTuple):
    """The interval grows with the time since `began_at`, which keeps a profile equally precise.

    So a short job has a profile too, and a long one pays almost nothing.
    """

    began_at: float
    samples: float
    """The profile is at all times as precise as one of so many evenly spaced samples."""

    def interval_s(self) -> float:
        return min(
            max(2 * (time.monotonic() - self.began_at) / self.samples, _QUICKEST_S), _SLOWEST_S
        )


class Sampler:
    def __init__(self, take: Callable[[float], None], schedule: Schedule, among: int = 1) -> None:
        """`take` gets the seconds that its sample stands for. `among` samplers share one rate."""
        self.schedule = schedule
        self._take, self._among, self._is_stopped = take, among, False
        self._held_share = 2 * _OFTEN_HELD
        """Of recent wake-ups, the share at which the job held on to the GIL."""
        patching.wrap_builtin(sys, "getswitchinterval", _as_the_job_set_it)
        start_thread("sampler", self._run)

    def stop(self) -> None:
        self._is_stopped = True

    def _sleep_until(self, due: float) -> None:
        wake_at = max(due - _EARLY_S * (self._held_share >= _OFTEN_HELD), time.monotonic())
        time.sleep(max(wake_at - time.monotonic(), 0))
        now = time.monotonic()
        self._held_share += ((now - wake_at >= _HELD_S) - self._held_share) / _REMEMBERED
        if now < due:
            _shorten()
            time.sleep(due - now)
            _restore()

    def _run(self) -> None:
        # The first wait may be short, or the start of a loader's worker would never be seen.
        jitter, least, guard = random.Random(), 0.0, Guard("sampling the stack")
        while not self._is_stopped:
            interval_s = self.schedule.interval_s() * self._among
            due, least = time.monotonic() + interval_s * (least + jitter.random()), 0.5
            self._sleep_until(due)
            # A call that holds the GIL delays the sample, which then stands for that time too.
            delay_s = min(max(time.monotonic() - due, 0.0), _MAX_DELAY_S)
            with guard:
                self._take(interval_s + delay_s)

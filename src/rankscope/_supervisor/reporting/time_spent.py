"""A running job's goodput, across its attempts."""

import time

from rankscope._base import names
from rankscope._diagnosis import goodput
from rankscope._supervisor.reporting.timeline import Timeline


class TimeSpent:
    def __init__(self, timeline: Timeline) -> None:
        self._timeline, self._started_at = timeline, time.time()
        self._attempts: dict[int, goodput.AttemptTime] = {}

    def note_success(self, attempt: int) -> None:
        if attempt in self._attempts:
            self._attempts[attempt] = self._attempts[attempt]._replace(has_succeeded=True)

    def show(self, attempt: int, so_far: goodput.AttemptTime) -> None:
        self._attempts[attempt] = so_far
        attempts = [each for _, each in sorted(self._attempts.copy().items())]
        split = goodput.split(self._started_at, time.time(), attempts)
        for category, spent in split.spent_s.items():
            labels = {names.TIME_CATEGORY: category}
            self._timeline.gauge(names.JOB_TIME, round(spent, 1), labels, "s")
        if split.goodput is not None:
            self._timeline.gauge(names.JOB_GOODPUT, round(split.goodput, 3), {})

"""Running a callback on the training thread, at the same point of each step."""

import time
from collections.abc import Callable
from typing import Any

from rankscope._base.errors import Guard
from rankscope._probes.timing import tracker
from rankscope._probes.timing.probe import PhaseProbe

_NO_STEPS_S = 3.0


class Edges:
    """The point is a step's end, or a forward pass while there are no steps, as in evaluation."""

    def __init__(self, phases: PhaseProbe) -> None:
        self._phases = phases
        self._at_step: set[Callable[[], None]] = set()
        self._at_forward: set[Callable[[], None]] = set()
        self._count, self._stepped_at = 0, time.monotonic()

    def are_steps(self) -> bool:
        if (count := self._phases.steps_done()) != self._count:
            self._count, self._stepped_at = count, time.monotonic()
        has_inputs = tracker.current.calls > 0
        return not has_inputs or time.monotonic() - self._stepped_at < _NO_STEPS_S

    def call_at_next(self, callback: Callable[[], None], is_step: bool | None = None) -> None:
        """Asking again before it has run does not make it run twice."""
        if self.are_steps() if is_step is None else is_step:
            if callback not in self._at_step:
                self._at_step.add(callback)
                self._phases.iterations.call_at_next(lambda: _run(self._at_step, callback))
        else:
            self._at_forward.add(callback)
            tracker.current.before_forward.add(self._on_forward)

    def _on_forward(self, *args: Any) -> None:
        tracker.current.before_forward.discard(self._on_forward)
        for callback in tuple(self._at_forward):
            _run(self._at_forward, callback)


def _run(waiting: set[Callable[[], None]], callback: Callable[[], None]) -> None:
    waiting.discard(callback)
    with Guard("looking at the job's memory"):
        callback()

"""The rank's resident memory between two steps, which leaves out what a step needs for a moment."""

import time

from rankscope._base.system.pages import resident_bytes
from rankscope._model.parts.memory import Resident
from rankscope._probes.memory.edges import Edges
from rankscope._probes.probe import Moment, Probe

# It is measured at every status while it moves by this much, and otherwise only every few seconds.
_MOVING_BYTES, _STEADY_INTERVAL_S, _FRESH_S = 4 * 2**20, 2.0, 4.0


class ResidentProbe(Probe):
    name = "resident"

    def __init__(self, edges: Edges) -> None:
        self._edges = edges
        self._bytes: int | None = None
        self._measured_at = self._due = 0.0

    def _measure(self) -> None:
        before, self._bytes, self._measured_at = self._bytes, resident_bytes(), time.monotonic()
        is_moving = abs((self._bytes or 0) - (before or 0)) >= _MOVING_BYTES
        self._due = self._measured_at + _STEADY_INTERVAL_S * (not is_moving)

    def read(self, moment: Moment) -> Resident | None:
        if (now := time.monotonic()) >= self._due:
            self._edges.call_at_next(self._measure)
        is_fresh = now - self._measured_at < _FRESH_S
        return Resident(self._bytes) if self._bytes and is_fresh else None

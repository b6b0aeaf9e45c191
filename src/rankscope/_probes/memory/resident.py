"""The rank's resident memory between two steps, which leaves out what a step needs for a moment."""

import time

from rankscope._base.system.pages import resident_bytes
from rankscope._model.parts.memory import Resident
from rankscope._probes.memory.edges import Edges
from rankscope._probes.probe import Moment, Probe

_FRESH_S = 3.0


class ResidentProbe(Probe):
    name = "resident"

    def __init__(self, edges: Edges) -> None:
        self._edges = edges
        self._bytes: int | None = None
        self._measured_at = 0.0

    def _measure(self) -> None:
        self._bytes, self._measured_at = resident_bytes(), time.monotonic()

    def read(self, moment: Moment) -> Resident | None:
        self._edges.call_at_next(self._measure)
        is_fresh = time.monotonic() - self._measured_at < _FRESH_S
        return Resident(self._bytes) if self._bytes and is_fresh else None

"""What torch's allocator holds on the device. It is read about once a second, between two steps.

Another thread could not read it safely: it would wait for the allocator's lock with the GIL held,
while the job's thread waits for the device.
"""

import time
from collections.abc import Callable

from rankscope._base import names
from rankscope._instruments import accelerator
from rankscope._instruments.accelerator import AllocatorStats
from rankscope._model.parts.memory import DeviceMemory, MemorySample, MemoryTrend
from rankscope._probes.memory.edges import Edges
from rankscope._probes.probe import Moment, Probe
from rankscope._telemetry import runtime

_INTERVAL_S = 0.7
_WARM_UP_SAMPLES = 1


class DeviceMemoryProbe(Probe):
    name = "device_memory"

    def __init__(self, edges: Edges, clock: Callable[[], float] = time.monotonic) -> None:
        self._edges, self._clock = edges, clock
        self._trend, self._samples = MemoryTrend(), 0
        self._latest: AllocatorStats | None = None
        self._due = 0.0

    def read(self, moment: Moment) -> DeviceMemory | None:
        if accelerator.is_initialized() and self._clock() >= self._due:
            self._due = self._clock() + _INTERVAL_S
            self._edges.call_at_next(self._measure)
        if not (stats := self._latest):
            return None
        return DeviceMemory(*stats[:5], windows=self._trend.windows())

    def _measure(self) -> None:
        if not (stats := accelerator.allocator_stats()):
            return
        before, self._latest = self._latest, stats
        self._samples += 1
        if self._samples > _WARM_UP_SAMPLES:
            self._trend.add(MemorySample(round(self._clock(), 1), stats.allocated))
        if pipeline := runtime.started():
            record = pipeline.registry.record
            record(names.DEVICE_ALLOCATED, "gauge", stats.allocated, {}, "By")
            record(names.DEVICE_RESERVED, "gauge", stats.reserved, {}, "By")
            record(names.DEVICE_PEAK, "gauge", stats.peak, {}, "By")
            record(names.DEVICE_LIMIT, "gauge", stats.limit, {}, "By")
            for name, unit, now, then in (
                (names.DEVICE_RETRIES, "{retry}", stats.retries, before and before.retries),
                (names.DEVICE_FAILURES, "{error}", stats.failures, before and before.failures),
            ):
                # The job may have reset torch's counters.
                record(name, "counter", now - then if then and then <= now else now, {}, unit)

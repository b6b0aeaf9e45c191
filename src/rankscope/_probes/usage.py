"""The worker's CPU time and memory, as metrics."""

import time
from collections.abc import Callable

from rankscope._base import names
from rankscope._base.system.pages import resident_bytes
from rankscope._probes.probe import Moment, Probe
from rankscope._telemetry import runtime
from rankscope._telemetry.pipeline import Pipeline


def _export_usage(pipeline: Pipeline) -> None:
    registry, exported = pipeline.registry, 0.0

    def record(pace: Callable[[], None]) -> None:
        nonlocal exported
        before, exported = exported, time.process_time()
        registry.record(names.CPU_TIME, "counter", exported - before, {}, "s")
        if resident := resident_bytes():
            registry.record(names.MEMORY, "gauge", resident, {}, "By")

    pipeline.before_collect.append(record)


class UsageProbe(Probe):
    name = "usage"

    def read(self, moment: Moment) -> None:
        if pipeline := runtime.started():
            pipeline.attachment(_export_usage)

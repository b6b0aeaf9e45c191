"""Signs of life other than training: `@prof` calls and imports."""

import sys

from rankscope._instruments.sites import Profiler
from rankscope._probes.probe import Probe
from rankscope._telemetry import runtime


def _profiler() -> Profiler | None:
    pipeline = runtime.started()
    return pipeline.attachment(Profiler.of) if pipeline else None


class Calls(Probe):
    name, counts = "calls", "activity"

    def progress(self) -> int:
        return profiler.calls() if (profiler := _profiler()) else 0

    def seconds(self) -> dict[str, float]:
        return profiler.seconds() if (profiler := _profiler()) else {}


class Imports(Probe):
    """Importing can take minutes on a shared file system."""

    name, counts = "imports", "start-up"

    def progress(self) -> int:
        return len(sys.modules)

"""One event per node with the versions of Python and the libraries, for `rankscope compare`."""

import sys
import time
from collections.abc import Callable

from rankscope._base import names
from rankscope._base.job import identity
from rankscope._base.records import INFO
from rankscope._instruments import accelerator
from rankscope._probes.probe import Moment, Probe
from rankscope._telemetry import runtime

_LIBRARIES = "torch numpy triton transformers accelerate deepspeed lightning pytorch_lightning"


def _loaded() -> dict[str, str]:
    """The versions of what the job has imported. A lazy module's `__getattr__` is not triggered."""
    found = {"python": sys.version.split()[0]}
    for name in _LIBRARIES.split():
        if version := getattr(sys.modules.get(name), "__dict__", {}).get("__version__"):
            found[name] = str(version)
    return found | accelerator.toolkit_versions()


class VersionProbe(Probe):
    name = "versions"

    def __init__(self, steps_done: Callable[[], int]) -> None:
        self._steps_done, self._has_told = steps_done, False

    def read(self, moment: Moment) -> None:
        if self._has_told or not (self._steps_done() and (pipeline := runtime.started())):
            return
        self._has_told = True
        if not identity.place_in_job().get(names.LOCAL_RANK):
            found = _loaded()
            body = ", ".join(f"{name} {version}" for name, version in found.items())
            facts = {f"{name}.version": version for name, version in found.items()}
            span = pipeline.tracer.current()
            pipeline.send_event(names.WORKER_VERSIONS, time.time_ns(), INFO, body, facts, span)

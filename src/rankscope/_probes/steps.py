"""Counting and timing optimizer steps, through torch's global step hook."""

import sys
import weakref
from collections.abc import Callable
from time import perf_counter
from types import CodeType, ModuleType
from typing import Any

from rankscope._base import names, patching, stacks
from rankscope._base.errors import contain
from rankscope._instruments import prof
from rankscope._probes.probe import Moment, Probe
from rankscope._telemetry import runtime
from rankscope._telemetry.pipeline import Pipeline
from rankscope._telemetry.registry import Feed

# With several optimizers, one leads. It is replaced once the others have stepped this often alone.
_PATIENCE = 32


def _feeds(pipeline: Pipeline) -> tuple[Feed, Feed]:
    registry = pipeline.registry
    count = registry.series(names.STEPS, "counter", "{step}", {})
    duration = registry.series(names.STEP_DURATION, "histogram", "s", {})
    return registry.feed(count), registry.feed(duration)


class Steps(Probe):
    """A step's time runs from the end of one optimizer step to the end of the next."""

    name, counts = "steps", "training"

    def __init__(self, on_step: Callable[[], None]) -> None:
        self.count = 0
        self.callers: dict[CodeType, int] = {}
        """The code that led to the lead optimizer's first step, and the offset in each."""
        self._on_step = on_step
        self._lead: Callable[[], object] = lambda: None
        self._without_lead = 0
        self._last = 0.0
        patching.when_imported("torch.optim.optimizer", self._hook)

    def progress(self) -> int:
        return self.count

    def read(self, moment: Moment) -> int:
        return self.count

    def _hook(self, module: ModuleType) -> None:
        if register := patching.find(module, "register_optimizer_step_post_hook", "step times"):
            register(self._after_step)

    def _after_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if prof.compiling():
            return
        try:
            if self._leads(optimizer):
                self._record()
        except Exception as error:
            contain("counting a step", error)

    def _leads(self, optimizer: Any) -> bool:
        lead = self._lead()
        if lead is not optimizer:
            self._without_lead += 1
            if lead is not None and self._without_lead < _PATIENCE:
                return False
            self._lead = weakref.ref(optimizer)
            self.callers = {frame.f_code: frame.f_lasti for frame in stacks.walk(sys._getframe())}
        self._without_lead = 0
        return True

    def _record(self) -> None:
        now = perf_counter()
        if pipeline := runtime.started():
            count, duration = pipeline.attachment(_feeds)
            count.pending.append(1)
            if self.count:
                duration.pending.append(now - self._last)
        self._last = now
        self.count += 1
        self._on_step()

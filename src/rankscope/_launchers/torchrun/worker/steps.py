"""Counting and timing optimizer steps, through torch's global step hook."""

import sys
import weakref
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from time import perf_counter
from types import ModuleType
from typing import Any

from rankscope._base import names, patching
from rankscope._base.errors import Guard, contain
from rankscope._instruments import prof
from rankscope._telemetry import runtime
from rankscope._telemetry.pipeline import Pipeline

_MODULE = "torch.optim.optimizer"
# With several optimizers, one leads. It is replaced once the others have stepped this often alone.
_PATIENCE = 32


class _AfterImport:
    """Calls back once a module has been imported. We must not import torch ourselves."""

    def __init__(self, name: str, callback: Callable[[ModuleType], None]) -> None:
        self._name, self._callback = name, callback
        self._finding = False

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self._name or self._finding:
            return None
        self._finding = True
        try:
            spec = find_spec(name)
        finally:
            self._finding = False
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_then_call_back(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == self._name and self in sys.meta_path:
                    sys.meta_path.remove(self)
                    self._callback(module)

            spec.loader.exec_module = execute_then_call_back  # type: ignore[method-assign]
        return spec


class _Feeds:
    def __init__(self, pipeline: Pipeline) -> None:
        registry = pipeline.registry
        self.count = registry.feed(registry.series(names.STEPS, "counter", "{step}", {}))
        self.duration = registry.feed(registry.series(names.STEP_DURATION, "histogram", "s", {}))


class Steps:
    """A step's time runs from the end of one optimizer step to the end of the next."""

    def __init__(self, on_step: Callable[[], None]) -> None:
        self.count = 0
        self._on_step = on_step
        self._lead: Callable[[], object] = lambda: None
        self._without_lead = 0
        self._last = 0.0
        if _MODULE in sys.modules:
            self._hook(sys.modules[_MODULE])
        else:
            sys.meta_path.insert(0, _AfterImport(_MODULE, self._hook))

    def _hook(self, module: ModuleType) -> None:
        with Guard("hooking the optimizer"):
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
        self._without_lead = 0
        return True

    def _record(self) -> None:
        now = perf_counter()
        if pipeline := runtime.current():
            feeds = pipeline.attachment(_Feeds)
            feeds.count.pending.append(1)
            if self.count:
                feeds.duration.pending.append(now - self._last)
        self._last = now
        self.count += 1
        self._on_step()

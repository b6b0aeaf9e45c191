"""Which GPU the worker uses. The supervisor reads its state, from outside."""

from types import ModuleType
from typing import Any

from rankscope._base.interpreter import patching
from rankscope._instruments import cuda
from rankscope._model.parts.gpu import Gpu
from rankscope._probes.probe import Moment, Probe


class GpuProbe(Probe):
    name = "gpu"

    def __init__(self) -> None:
        self._selected: int | None = None
        self._uuids: dict[int, str] = {}
        patching.when_imported("torch.cuda", lambda module: self._hook(module, "set_device"))
        patching.when_imported(
            "torch.accelerator", lambda module: self._hook(module, "set_device_index")
        )

    def _hook(self, module: ModuleType, name: str) -> None:
        patching.observe(module, name, after=self._note_selection)

    def _note_selection(self, *args: Any, **kwargs: Any) -> None:
        """On the job's thread, since each thread has a current device of its own."""
        if module := cuda.in_use():
            self._selected = module.current_device()

    def read(self, moment: Moment) -> Gpu | None:
        if not (module := cuda.in_use()):
            return None
        device = self._selected if cuda.usage.device is None else cuda.usage.device
        if device is None:
            if module.device_count() != 1:
                return None
            device = 0
        if device not in self._uuids:
            # torch read the properties as it started CUDA, so this does not reach the driver.
            self._uuids[device] = str(getattr(module.get_device_properties(device), "uuid", ""))
        return Gpu(self._uuids[device]) if self._uuids[device] else None

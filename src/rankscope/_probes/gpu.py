"""Which GPU the worker uses. The supervisor reads that GPU's state from outside the worker."""

from rankscope._instruments import accelerator
from rankscope._model.parts.gpu import Gpu
from rankscope._probes.probe import Moment, Probe


class GpuProbe(Probe):
    name = "gpu"

    def __init__(self) -> None:
        self._selected: int | None = None
        self._uuids: dict[int, str] = {}
        accelerator.on_device_selected(self._on_selected)

    def _on_selected(self, device: int) -> None:
        self._selected = device

    def read(self, moment: Moment) -> Gpu | None:
        if not accelerator.is_initialized():
            return None
        device = self._selected if accelerator.usage.device is None else accelerator.usage.device
        if device is None:
            if accelerator.device_count() != 1:
                return None
            device = 0
        if device not in self._uuids:
            self._uuids[device] = accelerator.uuid(device)
        return Gpu(self._uuids[device]) if self._uuids[device] else None

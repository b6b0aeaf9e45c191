"""The loss: the value that `backward` is called on, which is still the rank's own."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from rankscope._base import names
from rankscope._instruments import cuda
from rankscope._probes.probe import Probe
from rankscope._telemetry import runtime


class Loss(Probe):
    name = "loss"

    def __init__(self, steps_done: Callable[[], int]) -> None:
        self._steps_done = steps_done

    def on_backward(self, tensors: Sequence[Any]) -> None:
        """On the training thread, before a backward pass from these roots."""
        if len(tensors) != 1 or not hasattr(root := tensors[0], "is_cuda"):
            return
        if root.is_cuda:
            cuda.usage.device = root.device.index
        elif root.is_cpu and root.numel() == 1 and (pipeline := runtime.started()):
            value = root.item()
            if math.isfinite(value):
                pipeline.registry.record(names.LOSS, "gauge", value, {})

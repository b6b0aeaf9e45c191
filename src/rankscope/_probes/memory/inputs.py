"""The shape of what each forward pass is given, and the phase in which an error was raised.

An out-of-memory error is explained with these. No sample would do: the batch that matters is rare.
"""

import sys
import traceback
from collections import UserDict, deque
from math import prod
from typing import Any

from rankscope._model.parts.memory import Inputs
from rankscope._probes.probe import Moment, Probe
from rankscope._probes.timing import tracker
from rankscope._probes.timing.steps import StepProbe
from rankscope._telemetry.value_log import step_clock

_SHAPES, _MAX_DEPTH = 64, 4
_PHASE_FILES = {
    "/torch/autograd/graph.py": "backward",
    "/torch/utils/data/dataloader.py": "data",
    "/torch/nn/modules/module.py": "forward",
    "/torch/optim/optimizer.py": "optimizer",
}


def phase_of(error: BaseException) -> str:
    """An optimizer's closure runs passes of its own, and a backward pass may run a forward."""
    phase = ""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        code = frame.f_code
        found = next((p for f, p in _PHASE_FILES.items() if code.co_filename.endswith(f)), "")
        is_call = code.co_name in ("_call_impl", "wrapper", "__next__", "_engine_run_backward")
        if found and is_call and phase in ("", "optimizer"):
            phase = found
    return phase


class InputsProbe(Probe):
    name = "input_shapes"

    def __init__(self, steps: StepProbe) -> None:
        self._steps = steps
        self._shapes: deque[tuple[int, ...]] = deque(maxlen=_SHAPES)
        self._has_gradients, self._phase = True, ""
        tracker.current.before_forward.add(self._before_forward)

    def _before_forward(self, module: object, args: Any, kwargs: Any) -> None:
        self._has_gradients = tracker.current.state == tracker.FORWARD
        if self._has_gradients:  # A value that the job puts from here on belongs to this step.
            step_clock.count = self._steps.count
        value, tensor = args[0] if args else kwargs, sys.modules["torch"].Tensor
        if type(value) is not tensor:
            value = _first_tensor(value, tensor)
        # An input with a graph is another module's output, as when a loss module is called.
        if value is not None and not (value.requires_grad or value.is_nested):
            self._shapes.append(value.shape)

    def note_error(self, error: BaseException) -> None:
        self._phase = phase_of(error)

    def read(self, moment: Moment) -> Inputs | None:
        if not self._shapes:
            return Inputs(phase=self._phase) if self._phase else None
        *earlier, latest = list(self._shapes)
        alike = [shape for shape in earlier if len(shape) == len(latest)]
        if alike and alike.count(alike[0]) < len(alike):
            alike.sort(key=prod)
        usual, largest = (alike[len(alike) // 2], alike[-1]) if alike else ((), ())
        return Inputs(list(latest), list(usual), list(largest), self._phase, self._has_gradients)


def _first_tensor(value: Any, tensor: type) -> Any:
    """Quicker than `batches.tensors`, as it follows only the first item of each container."""
    for _ in range(_MAX_DEPTH):
        if isinstance(value, UserDict):
            value = value.data
        if isinstance(value, dict):
            value = dict.get(value, "input_ids", next(iter(dict.values(value)), None))
        elif isinstance(value, list | tuple):
            value = value[0] if value else None
        else:
            break
    return value if isinstance(value, tensor) else None

"""The shape of what each forward pass is given, and the phase in which an error was raised.

An out-of-memory error is explained with these. No sample would do: the batch that matters is rare.
"""

import sys
import traceback
from collections import UserDict, deque
from math import prod
from typing import Any

from rankscope._base.interpreter import dynamo
from rankscope._model.parts.memory import Inputs
from rankscope._probes.probe import Moment, Probe
from rankscope._probes.timing import tracker
from rankscope._probes.timing.iterations import IterationProbe
from rankscope._probes.timing.steps import StepProbe
from rankscope._telemetry.value_log import step_clock

_SHAPES, _MAX_MODELS, _MAX_DEPTH = 64, 32, 4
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

    def __init__(self, steps: StepProbe, iterations: IterationProbe) -> None:
        self._steps, self._iterations = steps, iterations
        self._by_model: dict[int, deque[tuple[int, ...]]] = {}
        self._shapes: deque[tuple[int, ...]] = deque()
        """Those of the model that was called last."""
        self._has_gradients, self._count, self._phase = True, 0, ""
        self._tensor: Any = None
        tracker.current.on_pass = self._on_pass

    @dynamo.never_compiled
    def _on_pass(self, module: object, args: Any, kwargs: Any) -> None:
        """It runs in every step, so the usual case calls no other function."""
        current, count = tracker.current, self._steps.count
        self._has_gradients = current.state == tracker.FORWARD
        # A value that the job puts from here on belongs to this step.
        if current.is_iterating:
            step_clock.count = self._iterations.count
        elif self._has_gradients:
            step_clock.count = count
        value = args[0] if args else kwargs.get("input_ids", kwargs)
        if type(value) is not self._tensor:
            self._tensor = sys.modules["torch"].Tensor
            value = dynamo.eagerly(_first_tensor, value, self._tensor)
        # An input with a graph is another module's output, as when a loss module is called.
        if value is None or value.requires_grad:
            return
        try:
            shape = value.shape
        except RuntimeError:  # A nested tensor has none.
            return
        if (shapes := self._by_model.get(id(module))) is None:
            if len(self._by_model) >= _MAX_MODELS:
                self._by_model.clear()
            shapes = self._by_model[id(module)] = deque(maxlen=_SHAPES)
        shapes.append(shape)
        self._shapes, self._count = shapes, count

    def note_error(self, error: BaseException) -> None:
        self._phase = phase_of(error)
        if self._count != self._steps.count:  # This step's batch has not been seen.
            self._shapes = deque()

    def read(self, moment: Moment) -> Inputs | None:
        if not (alike := list(self._shapes)):
            return Inputs(phase=self._phase) if self._phase else None
        latest = alike.pop()
        if alike.count(latest) < len(alike):
            alike = sorted((shape for shape in alike if len(shape) == len(latest)), key=prod)
        usual, largest = (alike[len(alike) // 2], alike[-1]) if alike else ((), ())
        return Inputs(list(latest), list(usual), list(largest), self._phase, self._has_gradients)


def _first_tensor(value: Any, tensor: Any) -> Any:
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
    if type(value) is tensor:
        return value
    # A fake tensor's sizes may be symbols, and comparing those would guard the job's graph on them.
    is_real = isinstance(value, tensor) and not getattr(value, "is_nested", False)
    return value if is_real and all(type(size) is int for size in value.shape) else None

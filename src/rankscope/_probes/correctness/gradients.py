"""Whether this rank's own gradient is finite, before a reduction mixes it with the others'.

One parameter near the model's input is watched, since a NaN in any later layer flows back to it.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from rankscope._base.interpreter import dynamo
from rankscope._instruments import accelerator, prof
from rankscope._instruments.readback import local_value, readback
from rankscope._probes.correctness import checksums, graph

_MAX_ELEMENTS = 4096
# Another parameter is chosen after this many passes in which the watched one had no gradient.
_FIRST_PATIENCE, _MAX_PATIENCE = 2, 4096


def _is_watchable(parameter: Any) -> bool:
    """Megatron adds a matrix's gradient to `main_grad`, and passes on uninitialised memory."""
    is_fused = parameter.ndim > 1 and hasattr(parameter, "main_grad")
    return checksums.is_plain(local_value(parameter)) and not (is_fused or parameter.is_complex())


class GradientWatch:
    def __init__(self, on_value: Callable[[int, float], None]) -> None:
        """`on_value` gets the step, and a number that is finite only if the gradient is."""
        self._on_value = on_value
        self._handle: Any = None
        self._step = 0
        self._missed, self._patience = _FIRST_PATIENCE, _FIRST_PATIENCE

    def on_backward(self, roots: Sequence[Any], step: int) -> None:
        self._step, self._missed = step, self._missed + 1
        if self._missed > self._patience:
            self._missed, self._patience = 0, min(2 * self._patience, _MAX_PATIENCE)
            self._choose(roots)

    def on_trial(self, first_step: int) -> None:
        self._missed, self._patience = _FIRST_PATIENCE, _FIRST_PATIENCE

    def _choose(self, roots: Sequence[Any]) -> None:
        if self._handle:
            self._handle.remove()
        if checksums.is_traced() or dynamo.is_autograd_compiled():
            return
        used = [p for p in graph.parameters_in_order(roots) if _is_watchable(p)]
        # A small one is read whole. Most rows of an embedding, which is large, get no gradient.
        early = used[: len(used) // 2 + 1]
        small = (each for each in early if local_value(each).numel() <= _MAX_ELEMENTS)
        if used:
            self._handle = next(small, used[min(1, len(used) - 1)]).register_hook(self._on_gradient)

    @dynamo.never_compiled
    def _on_gradient(self, gradient: Any) -> None:
        if not prof.compiling():
            self._missed = 0
            dynamo.eagerly(self._read, local_value(gradient))

    def _read(self, gradient: Any) -> None:
        if gradient is None or gradient.is_sparse or checksums.is_traced():
            return
        if not gradient.is_cpu and accelerator.is_capturing():
            return
        if gradient.requires_grad:
            gradient = gradient.detach()
        while gradient.numel() > _MAX_ELEMENTS:
            gradient = gradient[0] if gradient.ndim > 1 else gradient[:_MAX_ELEMENTS]
        # A sum of half-precision values could overflow by itself.
        total = gradient.sum() if gradient.element_size() > 2 else gradient.float().sum()
        if total.is_cpu:
            self._on_value(self._step, abs(total.item()))
        else:
            readback.read_later(total.abs(), functools.partial(self._on_value, self._step))

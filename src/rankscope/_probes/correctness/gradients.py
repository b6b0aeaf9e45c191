"""Whether this rank's own gradient is finite, before a reduction mixes it with the others'.

One parameter near the model's input is watched, since a NaN in any later layer flows back to it.
"""

import functools
from collections.abc import Callable, Sequence
from math import isfinite
from typing import Any

from rankscope._base.interpreter import dynamo
from rankscope._instruments import accelerator, prof
from rankscope._instruments.readback import local_value, readback
from rankscope._probes.correctness import checksums, graph
from rankscope._probes.timing import tracker
from rankscope._probes.timing.steps import StepProbe

_MAX_ELEMENTS = 4096
# Whether the watched parameter still gets gradients is checked at intervals that grow to this.
_MAX_STEPS_UNCHECKED = 1024


def _is_watchable(parameter: Any) -> bool:
    """Megatron adds a matrix's gradient to `main_grad`, and passes on uninitialised memory."""
    is_fused = parameter.ndim > 1 and hasattr(parameter, "main_grad")
    return checksums.is_plain(local_value(parameter)) and not (is_fused or parameter.is_complex())


def _sum_of_first(gradient: Any) -> Any:
    gradient = gradient._values() if gradient.is_sparse else gradient.detach()
    while gradient.numel() > _MAX_ELEMENTS:
        gradient = gradient[0] if gradient.ndim > 1 else gradient[:_MAX_ELEMENTS]
    return gradient.float().sum()  # A sum in half precision could overflow by itself.


class GradientWatch:
    def __init__(self, steps: StepProbe, on_value: Callable[[int, float], None]) -> None:
        """`on_value` gets the step, and a number that is finite only if the gradient is."""
        self._steps, self._on_value = steps, on_value
        self._handle: Any = None
        self._is_heard = self._is_summed_whole = False
        self._bad_at: int | None = None
        self._check()

    def on_trial(self, first_step: int) -> None:
        tracker.current.before_backward.add(self._choose)

    def _check(self) -> None:
        if not self._is_heard:
            tracker.current.before_backward.add(self._choose)
        self._is_heard, count = False, self._steps.count
        self._steps.call_at(count + min(max(count, 2), _MAX_STEPS_UNCHECKED), self._check)

    def _choose(self, roots: Sequence[Any]) -> None:
        tracker.current.before_backward.discard(self._choose)
        if self._handle:
            self._handle.remove()
        if checksums.is_traced() or dynamo.is_autograd_compiled():
            return
        used = [p for p in graph.parameters_in_order(roots) if _is_watchable(p)]
        # A small one is read whole. Most rows of an embedding, which is large, get no gradient.
        early = used[: len(used) // 2 + 1]
        small = (each for each in early if local_value(each).numel() <= _MAX_ELEMENTS)
        if used:
            watched = next(small, used[min(1, len(used) - 1)])
            is_small = watched.numel() <= _MAX_ELEMENTS and local_value(watched) is watched
            self._is_summed_whole = is_small and watched.element_size() > 2
            self._handle = watched.register_hook(self._on_gradient)

    @dynamo.never_compiled
    def _on_gradient(self, gradient: Any) -> None:
        if not prof.compiling():
            dynamo.eagerly(self._read, gradient)

    def _read(self, gradient: Any) -> None:
        self._is_heard = True
        if gradient is None or checksums.is_traced():
            return
        if not (is_cpu := gradient.is_cpu) and accelerator.is_capturing():
            return
        total = gradient.sum() if self._is_summed_whole else _sum_of_first(local_value(gradient))
        if not is_cpu:
            readback.read_later(total, functools.partial(self._note, self._steps.progress()))
        elif not isfinite(value := total.item()) or self._bad_at is not None:
            self._note(self._steps.progress(), value)

    def _note(self, step: int, value: float) -> None:
        if not isfinite(value):
            self._bad_at = step
        if self._bad_at is not None:
            self._on_value(step, abs(value))
            self._bad_at = self._bad_at if step <= self._bad_at else None

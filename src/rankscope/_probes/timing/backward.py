"""Timing the backward pass, and the wait for gradients with which it ends."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import repeat
from threading import get_ident
from time import perf_counter
from types import ModuleType, SimpleNamespace
from typing import Any

from rankscope._base import dynamo, patching
from rankscope._base.errors import contain
from rankscope._instruments import prof
from rankscope._probes.timing import marks
from rankscope._probes.timing.marks import BACKWARD, OTHER
from rankscope._probes.timing.steps import Steps

Observer = Callable[[Sequence[Any], int], None]
"""Given the roots of each outermost pass that accumulates gradients, and the steps done.

The compiler may be on, so it must keep that away from itself.
"""

_FEATURE = "loss, and no time for the backward pass"


class Backward:
    def __init__(self, steps: Steps, observe: Observer, is_timed: bool) -> None:
        self._steps, self._observe, self._is_timed = steps, observe, is_timed
        self._world: Any = SimpleNamespace(_default_pg=None)
        self._compiler: Any = SimpleNamespace(compiled_autograd_enabled=False)
        self._depth, self._hooked_node = 0, -1
        self._hooks: dict[int, Callable[[Any], None]] = {}
        """Shared by every node that we have hooked, and empty between our passes."""
        self._hook_holder: Any = None
        patching.when_imported("torch.autograd", self._wrap)
        patching.when_imported("torch", self._make_hook_holder)
        patching.when_imported("torch.distributed.distributed_c10d", self._meet_c10d)
        patching.when_imported("torch._dynamo.compiled_autograd", self._meet_compiler)

    def _meet_c10d(self, module: ModuleType) -> None:
        self._world = module._world

    def _meet_compiler(self, module: ModuleType) -> None:
        if hasattr(module, "compiled_autograd_enabled"):
            self._compiler = module

    def _make_hook_holder(self, torch: ModuleType) -> None:
        """A node takes a tensor's hooks in a quarter of the time of `register_prehook`."""
        holder = torch.empty(0, device="cpu")
        holder._backward_hooks = self._hooks
        self._hook_holder = holder

    def _wrap(self, autograd: ModuleType) -> None:
        if not (original := patching.find(autograd, "_engine_run_backward", _FEATURE)):
            return
        current, steps, observe, hooks = marks.current, self._steps, self._observe, self._hooks
        # DDP waits in a callback, after the last node. Ours is queued first, and so runs first.
        queue_callback = autograd.Variable._execution_engine.queue_callback
        on_first_node = partial(next, map(queue_callback, repeat(current.enter_wait)))

        # `Steps.progress`, and the usual case of `enter` and `leave`, are inlined: see `Marks`.
        @dynamo.never_compiled
        def _engine_run_backward(roots: Any, *args: Any, **kwargs: Any) -> Any:
            if prof.compiling():
                return original(roots, *args, **kwargs)
            outer: int | None = current.state
            if not self._is_timed:
                outer = None
            elif outer == OTHER and get_ident() == current.thread and not current.stepped_in_graph:
                current.state, note = BACKWARD, current.note
                note((perf_counter(), BACKWARD))
            else:
                outer = current.enter(BACKWARD)
            if not self._depth and kwargs.get("accumulate_grad"):
                try:
                    observe(roots, steps.count + current.stepped_in_graph)
                    may_wait = outer is not None and self._world._default_pg is not None
                    is_traced = self._compiler.compiled_autograd_enabled
                    first = roots[0] if roots and may_wait and not is_traced else None
                    if (node := getattr(first, "grad_fn", None)) is not None:
                        hooks[0] = on_first_node
                        # A graph that is run again has the hook already.
                        if (number := node._sequence_nr()) != self._hooked_node:
                            self._hooked_node = number
                            node._register_hook_dict(self._hook_holder)
                except Exception as error:
                    contain("timing a step", error)
            self._depth += 1
            try:
                return original(roots, *args, **kwargs)
            except BaseException as error:
                patching.set_traceback(error, error.__traceback__ and error.__traceback__.tb_next)
                raise
            finally:
                self._depth -= 1
                if outer is not None:
                    hooks.clear()
                    current.state, note = outer, current.note
                    note((perf_counter(), outer))

        autograd._engine_run_backward = _engine_run_backward  # type: ignore[attr-defined]

"""Timing the backward pass, and the wait for gradients with which it ends."""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

from rankscope._base import dynamo, patching
from rankscope._instruments import prof
from rankscope._probes.timing import marks

_FEATURE = "loss, and no time for the backward pass"


class Backward:
    def __init__(self, observe: Callable[[Sequence[Any]], None], is_timed: bool) -> None:
        """`observe` is given the roots of each outermost pass that accumulates gradients."""
        self._observe, self._is_timed = observe, is_timed
        self._world: Any = None
        self._compiler: Any = None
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
        self._compiler = module

    def _make_hook_holder(self, torch: ModuleType) -> None:
        """A node takes a tensor's hooks in a quarter of the time of `register_prehook`."""
        holder = torch.empty(0, device="cpu")
        holder._backward_hooks = self._hooks
        self._hook_holder = holder

    def _wrap(self, autograd: ModuleType) -> None:
        if not (original := patching.find(autograd, "_engine_run_backward", _FEATURE)):
            return
        self._at_end = autograd.Variable._execution_engine.queue_callback
        current = marks.current

        @dynamo.never_compiled
        def _engine_run_backward(roots: Any, *args: Any, **kwargs: Any) -> Any:
            if prof.compiling():
                return original(roots, *args, **kwargs)
            outer = current.enter(marks.BACKWARD) if self._is_timed else None
            if not self._depth and kwargs.get("accumulate_grad"):
                dynamo.eagerly(self._prepare, roots, outer is not None)
            self._depth += 1
            try:
                return original(roots, *args, **kwargs)
            except BaseException as error:
                error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
                raise
            finally:
                self._depth -= 1
                if outer is not None:
                    self._hooks.clear()
                    current.leave(outer)

        autograd._engine_run_backward = _engine_run_backward  # type: ignore[attr-defined]

    def _prepare(self, roots: Sequence[Any], is_timed: bool) -> None:
        self._observe(roots)
        if not (is_timed and self._world and self._world._default_pg and roots):
            return
        would_be_traced = getattr(self._compiler, "compiled_autograd_enabled", False)
        if not would_be_traced and (node := getattr(roots[0], "grad_fn", None)):
            self._hooks[0] = self._on_first_node
            if (number := node._sequence_nr()) != self._hooked_node:  # A graph can be run again.
                self._hooked_node = number
                node._register_hook_dict(self._hook_holder)

    @dynamo.never_compiled
    def _on_first_node(self, gradients: Any) -> None:
        """DDP waits in a callback, after the last node. Ours is queued first, and so runs first."""
        self._at_end(marks.current.enter_wait)

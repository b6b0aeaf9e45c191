"""Timing the backward pass, and the wait for gradients with which it ends."""

import sys
from collections.abc import Callable, Sequence
from functools import partial, update_wrapper
from itertools import repeat
from threading import get_ident
from time import perf_counter
from types import ModuleType, SimpleNamespace
from typing import Any

from rankscope._base.errors import contain
from rankscope._base.interpreter import dynamo, patching, stacks
from rankscope._instruments import prof
from rankscope._probes.timing import marks
from rankscope._probes.timing.marks import BACKWARD, OTHER
from rankscope._probes.timing.steps import Steps

Observer = Callable[[Sequence[Any], int], None]
"""Given the roots of each outermost pass that accumulates gradients, and the steps done.

The compiler may be on, so it must keep that away from itself.
"""

_FEATURE = "loss, and no time for the backward pass"


def _note_loop() -> None:
    marks.current.loop = {frame.f_code for frame in stacks.walk(sys._getframe())}


class Backward:
    def __init__(
        self, steps: Steps, observe: Observer, is_timed: bool, is_pipeline: Callable[[], int]
    ) -> None:
        self._steps, self._observe, self._is_timed = steps, observe, is_timed
        self._is_pipeline = is_pipeline
        self._world: Any = SimpleNamespace(_default_pg=None)
        self._compiler: Any = SimpleNamespace(compiled_autograd_enabled=False)
        self._depth, self._hooked_node = 0, -1
        self._hooks: dict[int, Callable[[Any], None]] = {}
        """Shared by every node that we have hooked, and empty between our passes."""
        self._hook_holder: Any = None
        patching.when_imported("torch.autograd", self._wrap)
        patching.when_imported("megatron.core.pipeline_parallel.schedules", self._meet_megatron)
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

    def _meet_megatron(self, schedules: ModuleType) -> None:
        def before_freeing(output: Any, is_freed: bool = False) -> None:
            if is_freed and getattr(output, "ndim", None) == 0 and output.requires_grad:
                self._observe([output], self._steps.progress())

        patching.observe(schedules, "deallocate_output_tensor", before=before_freeing)

    def _wrap(self, autograd: ModuleType) -> None:
        engine = autograd.Variable._execution_engine
        if original := patching.find(autograd, "_engine_run_backward", _FEATURE):
            timed = self._timed(original, self._observe, engine)
            timed.__module__ = autograd.__name__  # For pickle.
            autograd._engine_run_backward = timed  # type: ignore[attr-defined]
            autograd.Variable._execution_engine = self._engine_for_direct_calls(engine)

    def _engine_for_direct_calls(self, engine: Any) -> Any:
        """Megatron calls the engine itself, whose class is written in C and cannot be patched."""
        run = engine.run_backward
        timed = self._timed(run, self._observe_direct, engine)

        @dynamo.never_compiled
        def run_backward(_: Any) -> Any:
            # torch's own call gets the real one, so that its warnings name torch's file as ever.
            return run if self._depth else timed

        return type(
            type(engine).__name__, (type(engine),), {"run_backward": property(run_backward)}
        )()

    @dynamo.never_compiled
    def _observe_direct(self, roots: Sequence[Any], step: int) -> None:
        self._observe(roots if dynamo.eagerly(self._holds_values, roots) else (), step)

    def _holds_values(self, roots: Sequence[Any]) -> bool:
        """A pipeline may have freed its output, and left one uninitialised element in its place."""
        root = roots[0]
        if getattr(root, "grad_fn", None) is None or root.ndim == 0:
            return True
        made_as = root.grad_fn._input_metadata[root.output_nr].shape
        return tuple(made_as) == tuple(root.shape) and not self._is_pipeline()

    def _timed(self, original: Callable[..., Any], observe: Observer, engine: Any) -> Any:
        current, steps, hooks = marks.current, self._steps, self._hooks
        # DDP waits in a callback, after the last node. Ours is queued first, and so runs first.
        on_first_node = partial(next, map(engine.queue_callback, repeat(current.enter_wait)))

        # `Steps.progress`, and the usual case of `enter` and `leave`, are inlined: see `Marks`.
        @dynamo.never_compiled
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if prof.compiling():
                return original(*args, **kwargs)
            outer: int | None = current.state
            current.calls += 1
            if not self._is_timed:
                outer = None
            elif outer == OTHER and get_ident() == current.thread and not current.stepped_in_graph:
                current.state, note = BACKWARD, current.note
                note((perf_counter(), BACKWARD))
            else:
                outer = current.enter(BACKWARD)
            if not self._depth and kwargs.get("accumulate_grad"):
                try:
                    if not current.loop:
                        dynamo.eagerly(_note_loop)
                    roots = args[0] if args else kwargs["tensors"]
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
                return original(*args, **kwargs)
            except BaseException as error:
                patching.set_traceback(error, error.__traceback__ and error.__traceback__.tb_next)
                raise
            finally:
                self._depth -= 1
                if outer is not None:
                    hooks.clear()
                    current.state, note = outer, current.note
                    note((perf_counter(), outer))

        return update_wrapper(wrapper, original)

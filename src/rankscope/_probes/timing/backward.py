"""Timing the backward pass, and the wait for other ranks' gradients with which it ends."""

import sys
from collections.abc import Callable, Sequence
from functools import update_wrapper
from types import ModuleType
from typing import Any

from rankscope._base.interpreter import dynamo, patching, stacks
from rankscope._instruments import prof
from rankscope._probes.timing import tracker
from rankscope._probes.timing.steps import StepProbe
from rankscope._probes.timing.tracker import BACKWARD

OnBackward = Callable[[Sequence[Any], int], None]
"""Is given the roots of each outermost pass that accumulates gradients, and the count of steps."""

_FEATURE = "loss, and no time for the backward pass"


def _default_group() -> Any:
    world = getattr(sys.modules.get("torch.distributed.distributed_c10d"), "_world", None)
    return None if world is None else world._default_pg


def world_size() -> int:
    """0 if the process is in no group."""
    return 0 if (group := _default_group()) is None else int(group.size())


class BackwardHooks:
    def __init__(
        self,
        steps: StepProbe,
        on_backward: OnBackward,
        is_timed: bool,
        is_pipeline: Callable[[], int],
    ) -> None:
        self._steps, self._on_backward, self._is_timed = steps, on_backward, is_timed
        self._is_pipeline = is_pipeline
        self._engine: Any = None
        self._depth, self._hooked_node = 0, -1
        self._node_hooks: dict[int, Callable[[Any], None]] = {}
        """The hooks of every node that we have hooked. It is empty between timed passes."""
        self._hook_holder: Any = None
        patching.when_imported("torch", self._make_hook_holder)
        patching.when_imported("torch.autograd", self._hook_autograd)
        patching.when_imported("megatron.core.pipeline_parallel.schedules", self._hook_megatron)

    def _make_hook_holder(self, torch: ModuleType) -> None:
        """A node takes over a tensor's hooks in far less time than `register_prehook` needs."""
        holder = torch.empty(0, device="cpu")
        holder._backward_hooks = self._node_hooks
        self._hook_holder = holder

    def _hook_megatron(self, schedules: ModuleType) -> None:
        """Megatron frees a stage's output before the backward pass, so a loss is read earlier."""

        def before_freeing(output: Any, is_freed: bool = False) -> None:
            if is_freed and getattr(output, "ndim", None) == 0 and output.requires_grad:
                dynamo.eagerly(self._on_backward, [output], self._steps.progress())

        patching.observe(schedules, "deallocate_output_tensor", before=before_freeing)

    def _hook_autograd(self, autograd: ModuleType) -> None:
        self._engine = autograd.Variable._execution_engine
        if original := patching.find(autograd, "_engine_run_backward", _FEATURE):
            timed = self._timed(original, is_direct=False)
            timed.__module__ = autograd.__name__  # pickle finds a function by its module.
            autograd._engine_run_backward = timed  # type: ignore[attr-defined]
            autograd.Variable._execution_engine = self._engine_for_direct_calls()

    def _engine_for_direct_calls(self) -> Any:
        """Megatron calls the engine directly. Its class is written in C, so it is subclassed."""
        run, base = self._engine.run_backward, type(self._engine)
        timed = self._timed(run, is_direct=True)

        @dynamo.never_compiled
        def run_backward(_: Any) -> Any:
            # torch's own call gets the real method, so that warnings still name torch's file.
            return run if self._depth else timed

        return type(base.__name__, (base,), {"run_backward": property(run_backward)})()

    def _timed(self, original: Callable[..., Any], is_direct: bool) -> Any:
        current = tracker.current

        @dynamo.never_compiled
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if prof.compiling():
                return original(*args, **kwargs)
            current.calls += 1
            current.backward_passes += 1
            outer = current.enter(BACKWARD) if self._is_timed else None
            if not self._depth and kwargs.get("accumulate_grad"):
                roots = args[0] if args else kwargs.get("tensors", ())
                dynamo.eagerly(self._report, roots, is_direct)
                if outer is not None:
                    dynamo.eagerly(self._hook_first_node, roots)
            self._depth += 1
            try:
                return original(*args, **kwargs)
            except BaseException as error:
                patching.set_traceback(error, error.__traceback__ and error.__traceback__.tb_next)
                raise
            finally:
                self._depth -= 1
                if outer is not None:
                    self._node_hooks.clear()
                    current.switch(outer)

        return update_wrapper(wrapper, original)

    def _report(self, roots: Sequence[Any], is_direct: bool) -> None:
        if not tracker.current.loop:
            tracker.current.loop = {frame.f_code for frame in stacks.walk(sys._getframe())}
        is_readable = not is_direct or dynamo.eagerly(self._holds_value, roots[0])
        self._on_backward(roots if is_readable else (), self._steps.progress())

    def _holds_value(self, root: Any) -> bool:
        """A pipeline may have freed its output, and left one uninitialised element in its place."""
        if getattr(root, "grad_fn", None) is None or root.ndim == 0:
            return True
        original_shape = root.grad_fn._input_metadata[root.output_nr].shape
        return tuple(original_shape) == tuple(root.shape) and not self._is_pipeline()

    def _hook_first_node(self, roots: Sequence[Any]) -> None:
        node = getattr(roots[0], "grad_fn", None) if roots else None
        if node is None or _default_group() is None or dynamo.is_autograd_compiled():
            return
        self._node_hooks[0] = self._queue_start_of_wait
        if (number := node._sequence_nr()) != self._hooked_node:  # A retained graph has the hook.
            self._hooked_node = number
            node._register_hook_dict(self._hook_holder)

    @dynamo.never_compiled
    def _queue_start_of_wait(self, gradient: Any) -> None:
        # DDP waits in a callback that runs after the last node. Ours is queued first, so it runs
        # just before that wait. The engine accepts a callback only during a pass.
        self._engine.queue_callback(tracker.current.enter_wait)

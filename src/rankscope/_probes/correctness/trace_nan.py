"""For RANKSCOPE_TRACE_NAN: checks every module's output and every backward operation."""

import functools
import math
import sys
import weakref
from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple

from rankscope._base.interpreter import dynamo, patching
from rankscope._instruments import accelerator, prof
from rankscope._model.parts.loss import NanSource
from rankscope._probes import batches
from rankscope._probes.correctness import checksums, graph

_WRAPPERS = ("module", "_orig_mod", "_forward_module", "_fsdp_wrapped_module")
_MAX_CALLS = 100_000


class _Call(NamedTuple):
    """A module's forward pass."""

    module: weakref.ref[Any]
    root: weakref.ref[Any]
    inputs: Any
    """A scalar tensor that is finite only if they all are."""
    first_node: int
    end_node: int = 0


def _largest(values: Any) -> Any:
    """The largest magnitude among the floating-point tensors, or None if there are none."""
    tensors = (checksums.readable(tensor) for _, tensor in batches.tensors(values))
    floats = [
        t for t in tensors if t is not None and t.is_floating_point() and t.element_size() > 1
    ]
    each = [tensor.detach().abs().max().float() for tensor in floats]
    on_one_device = [scalar for scalar in each if scalar.device == each[0].device]
    return functools.reduce(sys.modules["torch"].maximum, on_one_device) if each else None


def _name(call: _Call) -> str:
    module, root = call.module(), call.root()
    path = next((n for n, each in root.named_modules() if each is module), "") if root else ""
    parts = [part for part in path.split(".") if part not in _WRAPPERS]
    return ".".join(parts) or type(module).__name__


class NanTracer:
    def __init__(self) -> None:
        self._stack: list[_Call] = []
        self._calls: list[_Call] = []
        self._suspects: list[tuple[_Call, bool, bool]] = []
        """Since the last loss: each call with a bad output, if that is NaN, and if an input was."""
        self._routine: set[int] = set()
        self.forward: NanSource | None = None
        """Where the latest loss became non-finite."""
        self.backward: NanSource | None = None
        """Where the first bad gradient arose, among those since the loss was last finite."""
        patching.when_imported("torch.nn.modules.module", self._hook)

    def _hook(self, module: ModuleType) -> None:
        module.register_module_forward_pre_hook(self._before)
        module.register_module_forward_hook(self._after, always_call=True)

    @dynamo.never_compiled
    def _before(self, module: Any, args: Any) -> None:
        if not prof.compiling():
            dynamo.eagerly(self._enter, module, args)

    @dynamo.never_compiled
    def _after(self, module: Any, args: Any, output: Any) -> None:
        if not prof.compiling():
            dynamo.eagerly(self._leave, module, output)

    def _may_look(self) -> bool:
        torch = sys.modules["torch"]
        is_forward = torch.is_grad_enabled() and torch._C._current_graph_task_id() == -1
        is_plain = torch._C._functorch.peek_interpreter_stack() is None  # Not inside `vmap`.
        return is_forward and is_plain and not (checksums.is_traced() or accelerator.is_capturing())

    def _enter(self, module: Any, args: Any) -> None:
        if self._may_look():
            own, number = weakref.ref(module), sys.modules["torch"].autograd._get_sequence_nr()
            root = self._stack[0].root if self._stack else own
            self._stack.append(_Call(own, root, _largest(args), number))

    def _leave(self, module: Any, output: Any) -> None:
        if not (self._stack and self._stack[-1].module() is module):
            return
        end = sys.modules["torch"].autograd._get_sequence_nr()
        call = self._stack.pop()._replace(end_node=end)
        if len(self._calls) < _MAX_CALLS:
            self._calls.append(call._replace(inputs=None))
            if (largest := _largest(output)) is not None:
                scalars = [largest] if call.inputs is None else [largest, call.inputs]
                checksums.read_all(scalars, functools.partial(self._note_output, self._calls[-1]))

    def _note_output(self, call: _Call, values: list[float]) -> None:
        if not math.isfinite(values[0]) and id(call.module()) not in self._routine:
            was_given = not all(map(math.isfinite, values[1:]))
            self._suspects.append((call, math.isnan(values[0]), was_given))

    def on_loss(self, value: float) -> None:
        suspects, self._suspects = self._suspects, []
        if math.isfinite(value):  # Then an infinity was meant, as in an attention mask.
            self._routine |= {id(call.module()) for call, is_nan, _ in suspects if not is_nan}
            self.forward = self.backward = None
        elif suspects:
            call, _, was_given = suspects[0]
            self.forward = NanSource(_name(call), input_was_bad=was_given)
        else:
            self.forward = NanSource("")

    def on_backward(self, roots: Sequence[Any]) -> None:
        calls, self._calls, self._stack = self._calls, [], []
        if checksums.is_traced() or accelerator.is_capturing() or dynamo.is_autograd_compiled():
            return
        for node in graph.nodes(roots):
            if node.next_functions:  # A parameter's own node outlives the pass.
                place = calls, type(node).__name__, node._sequence_nr()
                node.register_hook(functools.partial(self._after_node, *place))

    @dynamo.never_compiled
    def _after_node(
        self, calls: list[_Call], operation: str, number: int, made: Any, given: Any
    ) -> None:
        dynamo.eagerly(self._check_node, calls, operation, number, made)

    def _check_node(self, calls: list[_Call], operation: str, number: int, made: Any) -> None:
        def note(values: list[float]) -> None:
            if self.backward is None and not math.isfinite(values[0]):
                # Calls are listed as they end, so the first that holds the node is the innermost.
                call = next((c for c in calls if c.first_node <= number < c.end_node), None)
                self.backward = NanSource(_name(call) if call else "", operation)

        if (largest := _largest(made)) is not None:
            checksums.read_all([largest], note)

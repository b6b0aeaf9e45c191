"""Timing the forward pass, with no hook on each module.

Only the classes of the outermost modules are wrapped. Some are known beforehand, and the rest are
found in samples of the stack. A hook on an instance would be copied and saved with the model.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

from rankscope._base.interpreter import dynamo, frames, patching
from rankscope._instruments import prof
from rankscope._probes.timing import tracker
from rankscope._probes.timing.tracker import FORWARD, NO_GRAD

_KNOWN = {
    "torch.nn.parallel.distributed": "DistributedDataParallel",
    "torch._dynamo.eval_frame": "OptimizedModule",
}
# Some jobs keep making new module classes.
_MAX_CLASSES = 64


def _timed_call(cls: Any) -> Callable[..., Any]:
    from torch import _C, is_grad_enabled

    own = vars(cls).get("__call__")

    # cloudpickle may copy this along with the class, so it refers to our state only by module.
    def __call__(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        outer = None
        if not (prof.compiling() or _C._is_tracing()):  # Under `jit.trace`, shapes are tensors.
            tracker.current.calls += 1
            outer = tracker.current.enter(FORWARD if is_grad_enabled() else NO_GRAD)
            if outer is not None and (on_pass := tracker.current.on_pass):
                on_pass(self, args, kwargs)
            if outer is not None and tracker.current.before_forward:
                tracker.current.before_forward.tell(self, args, kwargs)
        try:
            return own(self, *args, **kwargs) if own else super(cls, self).__call__(*args, **kwargs)
        except BaseException as error:
            patching.set_traceback(error, error.__traceback__ and error.__traceback__.tb_next)
            raise
        finally:
            if outer is not None:
                tracker.current.switch(outer)
                if tracker.current.after_forward:
                    tracker.current.after_forward.tell(self)

    dynamo.never_compiled(__call__)
    return functools.update_wrapper(__call__, own) if own else __call__


class ForwardHooks:
    def __init__(self) -> None:
        self.in_compiled_function = False
        """Whether the job has been seen in a compiled function, which hides its modules' calls."""
        self._classes: dict[type, Any] = {}
        """Each class that is wrapped, with the `__call__` that it had of its own."""
        self._inner_classes: list[type] = []
        for module in _KNOWN:
            patching.when_imported(module, self._wrap_known)

    def _wrap_known(self, module: ModuleType) -> None:
        self.wrap(cls := getattr(module, _KNOWN[module.__name__]))
        if cls.__name__ == "DistributedDataParallel":
            patching.observe(cls, "__init__", after=self._note_inner_class)

    def _note_inner_class(self, result: None, wrapper: Any, *args: Any, **kwargs: Any) -> None:
        self._inner_classes = [*self._inner_classes[-_MAX_CLASSES:], type(wrapper.module)]

    def wrap_inner(self) -> None:
        """Wrap the models inside DDP, which an evaluation often calls directly.

        It is put off until the job seems idle, because the second wrapper slows every step.
        """
        has_compiled = getattr(sys.modules.get("torch._dynamo.utils"), "counters", None)
        while self._inner_classes and not has_compiled:  # Wrapping could cause a recompilation.
            self.wrap(self._inner_classes.pop())

    def wrap(self, cls: Any) -> bool:
        is_plain = isinstance(vars(cls).get("__call__", _timed_call), type(_timed_call))
        if cls in self._classes or len(self._classes) >= _MAX_CLASSES or not is_plain:
            return False
        self._classes[cls] = vars(cls).get("__call__")
        cls.__call__ = _timed_call(cls)
        return True

    def unwrap(self, cls: Any) -> None:
        if own := self._classes.pop(cls):
            cls.__call__ = own
        else:
            del cls.__call__

    def inspect_stack(self, thread: int, outermost_first: Sequence[frames.FrameSnapshot]) -> bool:
        """Wrap the outermost module on a stack that is in no phase. True if that module is new."""
        module = getattr(sys.modules.get("torch.nn.modules.module"), "Module", None)
        call = getattr(getattr(module, "_wrapped_call_impl", None), "__code__", None)
        for at, frame in enumerate(outermost_first):
            code = frame.f_code
            if code is call:
                classes = frames.locals_in(thread, code, "self", type)
                is_same = frames.stack(thread)[::-1][: at + 1] == outermost_first[: at + 1]
                return is_same and bool(classes) and self.wrap(classes[-1])
            if "/torch/_dynamo/" in code.co_filename and "disable" not in code.co_name:
                self.in_compiled_function |= "compile" in code.co_name or code.co_name == "_fn"
                return False
            if code.co_filename == __file__ or "/torch/fx/" in code.co_filename:
                return False
        return False

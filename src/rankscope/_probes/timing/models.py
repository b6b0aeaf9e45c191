"""Finding the model of a process that has no optimizer, and timing its `generate`.

Samples of the stack can miss a small model for long. So until the process makes an optimizer or
compiles anything, torch's global hook shows its first few calls of modules.
"""

import functools
import sys
from collections import Counter
from collections.abc import Callable
from threading import get_ident
from types import FunctionType, ModuleType
from typing import Any

from rankscope._base.errors import Guard
from rankscope._base.interpreter import dynamo, patching, stacks
from rankscope._instruments import prof
from rankscope._probes.timing import tracker
from rankscope._probes.timing.forward import ForwardHooks
from rankscope._probes.timing.tracker import NO_GRAD, OTHER

_MAX_LOOKS = 5000
_TRACERS = ("/torch/fx/", "/torch/jit/", "/torch/export/")


def _timed_generate(original: Callable[..., Any]) -> Callable[..., Any]:
    # cloudpickle may copy this along with the class, so it refers to our state only by module.
    @functools.wraps(original)
    @dynamo.never_compiled
    def generate(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        current, outer, result = tracker.current, None, None
        if not prof.compiling() and current.is_iterating and current.thread:
            if current.state == OTHER:  # A server may give each request to another thread.
                current.thread = get_ident()
            current.calls += 1
            outer = current.enter(NO_GRAD)
        try:
            return (result := original(self, *args, **kwargs))
        except BaseException as error:
            patching.set_traceback(error, error.__traceback__ and error.__traceback__.tb_next)
            raise
        finally:
            if outer is not None:
                current.switch(outer)
                if current.on_generated:
                    current.on_generated.tell(self, (args, kwargs), result)
                current.after_forward.tell(self)

    return generate


def _time_generate(cls: type) -> bool:
    owner: Any = next((each for each in cls.__mro__ if "generate" in vars(each)), None)
    if not (owner and isinstance(vars(owner)["generate"], FunctionType)):
        return False
    if patching.first_time(repr(owner), "generate timed"):
        owner.generate = _timed_generate(owner.generate)
    return True


def _hook_transformers(module: ModuleType) -> None:
    _time_generate(module.GenerationMixin)


class ModelFinder:
    def __init__(self, forward: ForwardHooks) -> None:
        self._forward = forward
        self._hook: Any = None
        self._looks = 0
        self._calls: Counter[int] = Counter()
        self._wrapped: list[type] = []
        patching.when_imported("torch.nn.modules.module", self._add_hook)
        patching.when_imported("torch._dynamo.eval_frame", self._hook_compiler)
        patching.when_imported("transformers.generation.utils", _hook_transformers)

    def _add_hook(self, module: ModuleType) -> None:
        self._hook = module.register_module_forward_pre_hook(self._look)

    def _hook_compiler(self, module: ModuleType) -> None:
        patching.observe(module.OptimizeContext, "__init__", lambda *_, **__: self.give_up())

    def _remove_hook(self) -> None:
        if self._hook:
            self._hook.remove()

    def give_up(self) -> None:
        """Leave no trace, as the model that trains or is compiled may be a different one."""
        self._remove_hook()
        while self._wrapped:
            self._forward.unwrap(self._wrapped.pop())

    @dynamo.never_compiled
    def _look(self, module: Any, args: Any) -> None:
        with Guard("looking for the model"):
            current = tracker.current
            self._looks += 1
            if self._looks > _MAX_LOOKS or current.thread is None or self._has_found(module):
                self._remove_hook()

    def _has_found(self, module: Any) -> bool:
        if tracker.current.state != OTHER:  # The call is inside one that is timed already.
            return tracker.current.state != tracker.DATA
        callers = list(stacks.walk(sys._getframe()))
        if any(tracer in f.f_code.co_filename for f in callers for tracer in _TRACERS):
            return False
        for frame in reversed(callers):
            is_generate = frame.f_code.co_name == "generate" and "self" in frame.f_code.co_varnames
            owner = type(frame.f_locals.get("self")) if is_generate else None
            # Ray calls an actor's method as it was when the actor was made.
            if owner and not hasattr(owner, "__ray_terminate__") and _time_generate(owner):
                return True
        if sum(frame.f_code.co_name == "_call_impl" for frame in callers) > 1:
            return False
        self._calls[id(module)] += 1
        if is_loop := self._calls[id(module)] > 1:
            self._wrapped += [type(module)] * self._forward.wrap(type(module))
        return is_loop

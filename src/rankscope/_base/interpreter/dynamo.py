"""Keeping `torch.compile` away from our code.

Around a graph break, it compiles each Python function that is called. Our hooks would then be
traced once, and never run.
"""

import sys
from collections.abc import Callable
from types import CodeType, ModuleType
from typing import Any, TypeVar

from rankscope._base.errors import contain
from rankscope._base.interpreter import patching

F = TypeVar("F", bound=Callable[..., Any])

_codes: set[CodeType] = set()
_skip: Callable[[CodeType], None] | None = None
set_compiler: Callable[[object], object] = bool
"""Sets this thread's compiler, or turns it off if given None. Returns the previous one."""


def never_compiled(function: F) -> F:
    """Exempt a function from compilation.

    Compiled code may still inline it or compile its callees.
    """
    _codes.add(function.__code__)
    if _skip:
        _skip(function.__code__)
    return function


@never_compiled
def eagerly(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function with the compiler off, and keep its errors from the job."""
    compiler = set_compiler(None)
    try:
        return function(*arguments)
    except Exception as error:
        contain("observing a step", error)
        return None
    finally:
        set_compiler(compiler)


def is_autograd_compiled() -> bool:
    module = sys.modules.get("torch._dynamo.compiled_autograd")
    return getattr(module, "compiled_autograd_enabled", False)


def _on_import(eval_frame: ModuleType) -> None:
    import torch

    global _skip, set_compiler
    set_compiler = torch._C._dynamo.eval_frame.set_eval_frame
    _skip = eval_frame.skip_code
    for code in list(_codes):
        eval_frame.skip_code(code)


def watch_for_import() -> None:
    if patching.first_time("torch._dynamo", "skip_code"):
        patching.when_imported("torch._dynamo.eval_frame", _on_import)

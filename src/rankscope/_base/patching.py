"""Wrapping other people's functions. A name that is missing costs its feature, and one warning."""

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from rankscope._base.errors import Guard, warn_once
from rankscope._base.state import process


def find(owner: object, name: str, feature: str) -> Any:
    found = getattr(owner, name, None)
    if found is None:
        version = getattr(sys.modules.get("torch"), "__version__", "")
        where = getattr(owner, "__name__", type(owner).__name__)
        warn_once(f"torch {version} has no {where}.{name}, so there will be no {feature}")
    return found


def wrap(owner: object, name: str, feature: str, around: Callable[..., Any]) -> bool:
    """Route calls of torch's `owner.name` through `around`, which is given the bound original."""
    import wrapt

    if find(owner, name, feature) is None:
        return False
    wrapt.wrap_function_wrapper(
        owner, name, lambda original, _, args, kwargs: around(original, *args, **kwargs)
    )
    return True


def when_imported(name: str, callback: Callable[[ModuleType], None]) -> None:
    """Call back once the job has imported a module, which we must not import first."""
    import wrapt

    def guarded(module: ModuleType) -> None:
        with Guard(f"observing {name}"):
            callback(module)

    wrapt.register_post_import_hook(guarded, name)


def wrap_builtin(module: ModuleType, name: str, around: Callable[..., Any]) -> None:
    """Once for the process. Not with wrapt, whose wrappers, unlike the original, do not pickle."""
    if not first_time(module.__name__, name):
        return
    original = getattr(module, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    wrapper.__module__ = module.__name__
    setattr(module, name, wrapper)


def first_time(owner: str, name: str) -> bool:
    is_new = (owner, name) not in process.patched
    process.patched.add((owner, name))
    return is_new


def observe(
    owner: Any,
    name: str,
    before: Callable[..., None] | None = None,
    after: Callable[..., None] | None = None,
) -> None:
    """Be told of each call, and change nothing. `after` is given the result first."""
    original = getattr(owner, name, None)
    where = f"{getattr(owner, '__module__', '')}.{owner.__name__}".lstrip(".")
    if original is None or not first_time(where, f"{name} {(before or after).__module__}"):
        return
    guard = Guard(f"observing {where}.{name}")

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if before:
            with guard:
                before(*args, **kwargs)
        try:
            result = original(*args, **kwargs)
        except BaseException as error:  # From Python 3.11, this keeps us out of its traceback.
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            raise
        if after:
            with guard:
                after(result, *args, **kwargs)
        return result

    if isinstance(owner, ModuleType):  # For pickle.
        wrapper.__module__ = owner.__name__
    setattr(owner, name, wrapper)

"""Wrapping functions of torch and Python. A missing one disables its feature, with a warning."""

import functools
import sys
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any, TypeVar

from rankscope._base.errors import Guard, warn_once
from rankscope._base.interpreter.stacks import is_ours

F = TypeVar("F", bound=Callable[..., Any])

# A wrapper that re-raises takes its own frame out of the traceback with this. Assigning to
# `__traceback__` would fail on an exception that is a frozen dataclass.
set_traceback = BaseException.with_traceback

_patched: set[tuple[str, str]] = set()


def find(owner: object, name: str, feature: str) -> Any:
    """Return `owner.name`, or warn that `feature` is unavailable and return None."""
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
    """Call back once the job has imported a module, without importing it ourselves."""
    import wrapt

    def guarded(module: ModuleType) -> None:
        with Guard(f"observing {name}"):
            callback(module)

    wrapt.register_post_import_hook(guarded, name)


def _hide_our_frames(error: BaseException) -> None:
    trace = error.__traceback__
    while trace and is_ours(trace.tb_frame.f_code.co_filename):
        trace = trace.tb_next
    set_traceback(error, trace)


def wrap_method(owner: type, name: str, around: Callable[..., Any]) -> None:
    """Route calls of a method, if there is one, through `around`, which is given the original."""
    if (original := getattr(owner, name, None)) is None:
        return

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        try:
            return around(original, *args, **kwargs)
        except BaseException as error:
            _hide_our_frames(error)
            raise

    setattr(owner, name, wrapper)


class _Builtin:
    """Replaces a built-in function, and passes for it.

    A Python function would not do, because it is given `self` when it is stored on a class.
    """

    def __init__(self, original: Any, around: Callable[..., Any], name: str) -> None:
        self.__wrapped__, self._around, self._name = original, around, name
        self.__doc__, self.__module__ = original.__doc__, getattr(original, "__module__", "")

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._around(self.__wrapped__, *args, **kwargs)
        except BaseException as error:
            _hide_our_frames(error)
            raise

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.__wrapped__)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self.__wrapped__

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    def __reduce__(self) -> tuple[Any, ...]:
        from pkgutil import resolve_name

        return resolve_name, (self._name,)


def wrap_builtin(module: ModuleType, name: str, around: Callable[..., Any]) -> None:
    """Route calls of a built-in function through `around`, which is given the original."""
    if first_time(module.__name__, name):
        setattr(module, name, _Builtin(getattr(module, name), around, f"{module.__name__}:{name}"))


def wrap_in_place(function: Any, around: Callable[..., Any]) -> None:
    """Route calls of a Python function with no parameters through `around`.

    The function keeps its identity, so this also reaches those who have imported it by name.
    """
    original = function.__wrapped__ = FunctionType(function.__code__, function.__globals__)
    function.__kwdefaults__ = {"call": functools.partial(around, original)}
    function.__code__ = (lambda *, call: call()).__code__


def as_pybind_method(wrapper: F, original: Any) -> F:
    """Give a wrapper, and its code, the name of the C++ method that it replaces.

    On a Python subclass, pybind11 would take the wrapper for an override and call it in an endless
    loop. It does not if the calling frame has the method's name, and the instance as its first
    argument.
    """
    wrapper.__code__ = wrapper.__code__.replace(co_name=original.__name__)
    functools.update_wrapper(wrapper, original)
    return wrapper


def first_time(owner: str, name: str) -> bool:
    """Return True only on the first call with these names, so that a patch is applied once."""
    is_new = (owner, name) not in _patched
    _patched.add((owner, name))
    return is_new


def observe(
    owner: Any,
    name: str,
    before: Callable[..., None] | None = None,
    after: Callable[..., None] | None = None,
) -> None:
    """Call `before` and `after` around a Python function. `after` also gets the result, first."""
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
            set_traceback(error, error.__traceback__ and error.__traceback__.tb_next)
            raise
        if after:
            with guard:
                after(result, *args, **kwargs)
        return result

    if isinstance(owner, ModuleType):  # pickle finds a function through its `__module__`.
        wrapper.__module__ = owner.__name__
    setattr(owner, name, wrapper)

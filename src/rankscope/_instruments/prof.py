"""`@prof` and `span`: a wrapper for each kind of callable."""

import functools
import inspect
import sys
import types
from collections.abc import AsyncGenerator, Callable, Generator
from contextlib import ContextDecorator
from time import perf_counter
from typing import Any, TypeVar, cast, overload

from rankscope._base import names
from rankscope._instruments import device_time
from rankscope._instruments.meter import FOLD_AT
from rankscope._instruments.sites import Call, Site, site_for, span_budget

F = TypeVar("F", bound=Callable[..., Any])
Function = Callable[..., Any]


def _ask_torch_once_loaded() -> bool:
    compiler = sys.modules.get("torch.compiler")
    if compiler is None or not hasattr(compiler, "is_dynamo_compiling"):
        return False
    if compiler.is_dynamo_compiling():
        return True
    global compiling
    compiling = compiler.is_dynamo_compiling
    return False


# It returns True only while `torch.compile` traces the caller, which must then record nothing.
compiling: Callable[[], bool] = _ask_torch_once_loaded


def _wrap_function(fn: Function, site: Site, attributes: Any) -> Function:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if compiling():
            return fn(*args, **kwargs)
        if site.needs_call or span_budget.get().spans_left:
            if site.is_off:
                return fn(*args, **kwargs)
            with Call(site, attributes):
                return fn(*args, **kwargs)
        start = perf_counter()
        try:
            result = fn(*args, **kwargs)
        except BaseException as error:
            site.finish(perf_counter() - start, error)
            raise
        elapsed = perf_counter() - start
        site.pending.append(elapsed)
        if elapsed > site.slow or len(site.pending) >= FOLD_AT:
            site.after_unusual_call(elapsed)
        return result

    return wrapper


def _wrap_for_device(fn: Function, site: Site) -> Function:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if compiling() or not (start := device_time.begin(site)):
            return fn(*args, **kwargs)
        try:
            return fn(*args, **kwargs)
        finally:
            device_time.end(site, start)

    return wrapper


def _wrap_coroutine(fn: Function, site: Site, attributes: Any) -> Function:
    async def wrapper(*args: Any, **kwargs: Any) -> Any:
        if site.is_off:
            return await fn(*args, **kwargs)
        with Call(site, attributes):
            return await fn(*args, **kwargs)

    return wrapper


def _wrap_generator(fn: Function, site: Site, attributes: Any) -> Function:
    def wrapper(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        if compiling() or site.is_off:
            return (yield from fn(*args, **kwargs))
        inner = fn(*args, **kwargs)
        call = Call(site, attributes)
        # Values pass through a list, so that we hold no reference to one that the caller has.
        advance, box = inner.send, [None]
        while True:
            call.resume()
            try:
                box.append(advance(box.pop()))
            except BaseException as end:
                call.suspend()
                if isinstance(end, StopIteration):
                    call.finish(None)
                    return end.value
                call.finish(end)
                raise
            call.suspend()
            try:
                box.append((yield box.pop()))
                advance = inner.send
            except BaseException as thrown:
                box.append(thrown)  # type: ignore[arg-type]
                advance = inner.throw

    return wrapper


def _first_step(inner: AsyncGenerator[Any, Any]) -> Any:
    """Hide `inner` from the event loop, which would close it and its wrapper concurrently."""
    hooks = sys.get_asyncgen_hooks()
    sys.set_asyncgen_hooks(firstiter=None, finalizer=lambda generator: None)
    try:
        return inner.asend(None)
    finally:
        sys.set_asyncgen_hooks(*hooks)


def _wrap_async_generator(fn: Function, site: Site, attributes: Any) -> Function:
    async def wrapper(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        inner = fn(*args, **kwargs)
        call = Call(site, attributes)
        box = [_first_step(inner)]
        while True:
            call.resume()
            try:
                box.append(await box.pop())
            except BaseException as end:
                call.suspend()
                if isinstance(end, StopAsyncIteration):
                    call.finish(None)
                    return
                call.finish(end)
                raise
            call.suspend()
            try:
                box.append(inner.asend((yield box.pop())))
            except BaseException as thrown:
                box.append(inner.athrow(thrown))

    return wrapper


def _with_own_code(wrapper: Function) -> Function:
    """`torch.compile` allows a code object only a few variants, so wrappers must not share one."""
    wrapper.__code__ = wrapper.__code__.replace()
    return wrapper


def default_key(fn: Any) -> str:
    """torch's name for a function: qualified if it is a method or nested, else `module.name`."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    if not hasattr(fn, "__qualname__"):
        fn = type(fn)
    qualified: str = fn.__qualname__
    module = (getattr(fn, "__module__", None) or "").rpartition(".")[2]
    return qualified if "." in qualified or not module else f"{module}.{qualified}"


def instrument(
    fn: Any,
    key_of: Callable[[Any], str],
    group: str | None,
    spans: bool | None = None,
    attributes: Any = None,
    device: bool = False,
) -> Any:
    options = (key_of, group, spans, attributes, device)
    if isinstance(fn, staticmethod | classmethod):
        return type(fn)(instrument(fn.__func__, *options))
    if isinstance(fn, property):
        return fn.getter(instrument(fn.fget, *options))
    if isinstance(fn, functools.cached_property):
        return functools.cached_property(instrument(fn.func, *options))
    if not callable(fn):
        raise TypeError(f"@prof decorates a function, not {fn!r}; give a name as @prof(name=...)")
    site = site_for(key_of(fn), group, spans)
    if inspect.isasyncgenfunction(fn):
        wrapper = _wrap_async_generator(fn, site, attributes)
    elif inspect.isgeneratorfunction(fn):
        wrapper = _wrap_generator(fn, site, attributes)
        if getattr(getattr(fn, "__code__", None), "co_flags", 0) & inspect.CO_ITERABLE_COROUTINE:
            wrapper = types.coroutine(wrapper)
    elif inspect.iscoroutinefunction(fn) or inspect.iscoroutinefunction(type(fn).__call__):
        wrapper = _wrap_coroutine(fn, site, attributes)
    else:
        wrapper = _wrap_function(fn, site, attributes)
        if device:  # This wrapper goes outside, so that the host's time excludes the events.
            wrapper, device = _wrap_for_device(_with_own_code(wrapper), site), False
    if device:
        raise TypeError(
            f"device=True takes a plain function. While {site.key} is suspended, "
            "other work would reach the device and be counted as its own"
        )
    _with_own_code(wrapper)
    for extra in ("cache_info", "cache_clear"):
        if hasattr(fn, extra):
            setattr(wrapper, extra, getattr(fn, extra))
    copied = functools.WRAPPER_UPDATES if inspect.isroutine(fn) else ()
    return functools.update_wrapper(wrapper, fn, updated=copied)


@overload
def prof(
    fn: F, group: str = ..., *, name: str | None = ..., span: bool | None = ..., device: bool = ...
) -> F: ...
@overload
def prof(
    fn: None = None,
    group: str = ...,
    *,
    name: str | None = ...,
    span: bool | None = ...,
    device: bool = ...,
) -> Callable[[F], F]: ...
def prof(
    fn: Any = None,
    group: str = names.DEFAULT_GROUP,
    *,
    name: str | None = None,
    span: bool | None = None,
    device: bool = False,
) -> Any:
    """Count and time every call of a function, and give some of the calls a span.

    It measures the host. A function that only queues GPU work returns before that work is done.

    Args:
        group: the `metric.group` attribute, which also selects the metric handler.
        name: replaces the function's own name as `prof.function`.
        span: True gives every call a span, and False none. By default, calls are sampled.
        device: also time the work that each call queues on the current CUDA stream, as
            `rankscope.prof.device_duration`. It never starts CUDA or waits for it.
    """
    if span not in (None, True, False):
        raise ValueError(f"span={span!r} is not valid; choose from None (sampled), True and False")

    def decorate(function: Any) -> Any:
        key_of = default_key if name is None else lambda _: str(name)
        spans = None if span is None else bool(span)
        return instrument(function, key_of, group, spans, device=device)

    return decorate if fn is None else decorate(fn)


class span(ContextDecorator):
    """A block that always gets a span with these attributes, and is timed like a `@prof` call."""

    def __init__(self, name: str, /, **attributes: object) -> None:
        self._name = name
        self._attributes = attributes
        self._calls: list[Call] = []

    def __call__(self, func: F) -> F:
        name, group = str(self._name), names.DEFAULT_GROUP
        return cast(F, instrument(func, lambda _: name, group, True, self._attributes))

    def __enter__(self) -> None:
        if not compiling():
            call = Call(site_for(str(self._name), names.DEFAULT_GROUP, True), self._attributes)
            self._calls.append(call)
            call.resume()

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: types.TracebackType | None,
    ) -> None:
        if self._calls:
            self._calls.pop().__exit__(kind, error, traceback)

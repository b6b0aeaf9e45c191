"""Reading another thread's stack, without ever holding one of its frames.

A frame that we held as its function returned would keep its locals alive. Code counts on their end:
torch's compiler resets a flag in a local's `__del__`, and fails if that comes late.

So each reader is one chain of built-in iterators, in which the GIL cannot change hands, and gives
back plain data. The garbage collector is off meanwhile. On Python 3.11, making a frame's object can
start a collection, and a finalizer could then give up the GIL and crash the process:
https://github.com/python/cpython/issues/106883.
"""

import gc
import sys
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate, chain, compress, repeat, starmap, takewhile
from operator import attrgetter, is_, itemgetter, methodcaller
from types import CodeType
from typing import Any, NamedTuple, TypeVar

_T = TypeVar("_T")
_ONE_CALL = ((),)
_CODE = attrgetter("f_code")
_NAME = "co_qualname" if sys.version_info >= (3, 11) else "co_name"
_PLACE = attrgetter("f_code.co_filename", f"f_code.{_NAME}", "f_lineno")

Place = tuple[str, str, int | None]
"""A frame's file, function and line."""


class FrameSnapshot(NamedTuple):
    """A copy of a frame's position, with the same attribute names as a real frame."""

    f_code: CodeType
    f_lasti: int
    f_lineno: int | None


def _at_once(builtins_only: Iterator[_T]) -> list[_T]:
    """Run an iterator to its end with the garbage collector off.

    No bytecode runs in between, so the job can neither see the collector off nor change its setting
    meanwhile.
    """
    was_on: list[bool] = []
    note = map(was_on.append, starmap(gc.isenabled, _ONE_CALL))
    off: Iterator[Any] = filter(None, chain(note, starmap(gc.disable, _ONE_CALL)))
    on: Iterator[Any] = filter(None, starmap(gc.enable, compress(_ONE_CALL, was_on)))
    try:
        return list(chain(off, builtins_only, on))
    finally:
        list(on)  # Turn the collector back on if something raised. Otherwise `on` is empty.


def _outward(thread: int) -> Iterator[Any]:
    """Iterate over a thread's frames. It must be exhausted, or it keeps a frame alive."""
    innermost = map(methodcaller("get", thread), starmap(sys._current_frames, _ONE_CALL))
    links: Iterator[Any] = chain(innermost, repeat("f_back"))
    return takewhile(bool, accumulate(links, getattr))


def stack(thread: int) -> list[FrameSnapshot]:
    """Return a thread's stack, innermost frame first."""
    return list(
        starmap(FrameSnapshot, _at_once(map(attrgetter(*FrameSnapshot._fields), _outward(thread))))
    )


def places(thread: int) -> list[Place]:
    """Like `stack`, but it holds no code object, and is quicker to make and to hash."""
    return _at_once(map(_PLACE, _outward(thread)))


def locals_in(thread: int, code: CodeType, name: str, convert: Callable[[Any], _T]) -> list[_T]:
    """Return `convert(argument)` for each running call of `code`, innermost first.

    `name` is the argument's name, and `convert` must be a built-in such as `id`.
    """
    calls = compress(_outward(thread), map(partial(is_, code), map(_CODE, _outward(thread))))
    values = map(methodcaller("get", name), map(attrgetter("f_locals"), calls))
    return _at_once(map(convert, values))


def innermost_code() -> dict[int, tuple[CodeType, CodeType | None]]:
    """Return, for each thread, the code that is running and the code that called it."""

    def each(view: str) -> Iterator[Any]:
        return chain.from_iterable(map(methodcaller(view), starmap(sys._current_frames, _ONE_CALL)))

    callers = map(
        getattr, map(attrgetter("f_back"), each("values")), repeat("f_code"), repeat(None)
    )
    threads, own, outer = _at_once(map(list, (each("keys"), map(_CODE, each("values")), callers)))
    return dict(zip(threads, zip(own, outer, strict=True), strict=True))


def handled_error(thread: int, convert: Callable[[Any], _T]) -> _T:
    """Apply a built-in such as `id` to the exception that a thread is handling, or to None."""
    found = map(methodcaller("get", thread), starmap(sys._current_exceptions, _ONE_CALL))
    # Before 3.12, each value is a tuple like that of `sys.exc_info`.
    if sys.version_info < (3, 12):
        found = map(itemgetter(1), chain(filter(None, found), [(None, None)]))
    return _at_once(map(convert, found))[0]

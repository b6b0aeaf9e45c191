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


class FrameSnapshot(NamedTuple):
    """Where a frame stood, under the names that a real one has."""

    f_code: CodeType
    f_lasti: int
    f_lineno: int | None


def _at_once(builtins_only: Iterator[_T]) -> list[_T]:
    """No bytecode runs between off and on, so the job cannot see the switch or lose its own."""
    was_on: list[bool] = []
    note = map(was_on.append, starmap(gc.isenabled, _ONE_CALL))
    off: Iterator[Any] = filter(None, chain(note, starmap(gc.disable, _ONE_CALL)))
    on: Iterator[Any] = filter(None, starmap(gc.enable, compress(_ONE_CALL, was_on)))
    try:
        return list(chain(off, builtins_only, on))
    finally:
        list(on)  # Used up already, unless something raised.


def _outward(thread: int) -> Iterator[Any]:
    """It lets go of the last frame only once it has been run to its end."""
    innermost = map(methodcaller("get", thread), starmap(sys._current_frames, _ONE_CALL))
    links: Iterator[Any] = chain(innermost, repeat("f_back"))
    return takewhile(bool, accumulate(links, getattr))


def stack(thread: int) -> list[FrameSnapshot]:
    """Innermost first."""
    return list(
        starmap(FrameSnapshot, _at_once(map(attrgetter(*FrameSnapshot._fields), _outward(thread))))
    )


def locals_in(thread: int, code: CodeType, name: str, convert: Callable[[Any], _T]) -> list[_T]:
    """Of an argument of each call of `code`, innermost first, what a built-in such as `id` says."""
    calls = compress(_outward(thread), map(partial(is_, code), map(_CODE, _outward(thread))))
    values = map(methodcaller("get", name), map(attrgetter("f_locals"), calls))
    return _at_once(map(convert, values))


def innermost_code() -> dict[int, tuple[CodeType, CodeType | None]]:
    """By thread, the code that runs and the code that called it."""

    def each(view: str) -> Iterator[Any]:
        return chain.from_iterable(map(methodcaller(view), starmap(sys._current_frames, _ONE_CALL)))

    callers = map(
        getattr, map(attrgetter("f_back"), each("values")), repeat("f_code"), repeat(None)
    )
    threads, own, outer = _at_once(map(list, (each("keys"), map(_CODE, each("values")), callers)))
    return dict(zip(threads, zip(own, outer, strict=True), strict=True))


def handled_error(thread: int, convert: Callable[[Any], _T]) -> _T:
    """What a built-in such as `id` makes of the exception that a thread is handling, or of None."""
    found = map(methodcaller("get", thread), starmap(sys._current_exceptions, _ONE_CALL))
    if sys.version_info < (3, 12):  # It gives what `sys.exc_info` does.
        found = map(itemgetter(1), chain(filter(None, found), [(None, None)]))
    return _at_once(map(convert, found))[0]

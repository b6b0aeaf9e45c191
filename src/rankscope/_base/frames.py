"""Reading the frames of another thread, with the garbage collector held off.

Python 3.11 makes a frame's object when it is first asked for, and that can start a collection. If
a finalizer then gives up the GIL, the other thread moves on and the reader is left with freed
memory, or the two deadlock: https://github.com/python/cpython/issues/106883.
"""

import gc
import sys
from collections.abc import Iterator
from itertools import accumulate, chain, compress, islice, repeat, starmap, takewhile
from types import FrameType
from typing import Any, TypeVar

_T = TypeVar("_T")
_ONE_CALL = ((),)


def _without_collection(builtins_only: Iterator[_T]) -> list[_T]:
    """No bytecode runs between off and on, so the job cannot see the switch or lose its own."""
    was_on: list[bool] = []
    note = map(was_on.append, starmap(gc.isenabled, _ONE_CALL))
    off: Iterator[Any] = filter(None, chain(note, starmap(gc.disable, _ONE_CALL)))
    on: Iterator[Any] = filter(None, starmap(gc.enable, compress(_ONE_CALL, was_on)))
    try:
        return list(chain(off, builtins_only, on))
    finally:
        list(on)  # Used up already, unless something raised.


def innermost() -> dict[int, FrameType]:
    """By thread."""
    return _without_collection(starmap(sys._current_frames, _ONE_CALL))[0]


def exceptions() -> dict[int, Any]:
    """What each thread is handling."""
    return _without_collection(starmap(sys._current_exceptions, _ONE_CALL))[0]


def outward(frame: FrameType | None, most: int | None = None) -> list[FrameType]:
    """This frame, and then its callers."""
    callers: Iterator[Any] = accumulate(repeat("f_back"), getattr, initial=frame)
    return _without_collection(islice(takewhile(bool, callers), most))


def local(frame: FrameType, name: str) -> Any:
    return _without_collection(map(getattr, [frame], ["f_locals"]))[0].get(name)

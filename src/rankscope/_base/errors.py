"""Keeping rankscope's own errors from the job: they are caught, counted and reported once."""

import logging
import os
import signal
import threading
import traceback
from collections import deque
from contextlib import suppress
from types import TracebackType

from rankscope._base.console import say
from rankscope._base.records import Signal, take
from rankscope._base.text import printable

THREAD_PREFIX = "rankscope-"
ERROR_LOG_VARIABLE = "_RANKSCOPE_ERROR_LOG"
"""Names a file that gets every contained error with its traceback. The test suite reads it."""
_MAX_WARNINGS = 200

warned: set[object] = set()
"""The keys of the warnings that have been given."""
# Appending to a deque is atomic, so a signal handler can count a drop too.
_drops: deque[tuple[Signal, str, int]] = deque()


def warn_once(message: str, key: object = None) -> None:
    """Log `message`, unless a message with the same `key` (by default, itself) came before."""
    key = message if key is None else key
    if key in warned or len(warned) >= _MAX_WARNINGS:
        return
    warned.add(key)
    warn(message)


def warn(message: str) -> None:
    # `warnings.warn` is not used, because it would raise into the job under `-W error`.
    try:
        logger = logging.getLogger("rankscope")
        if logger.hasHandlers():
            logger.warning("rankscope: %s", printable(message))
        elif logger.isEnabledFor(logging.WARNING):
            say(message)
    except Exception as error:
        reraise_signal(error)


def is_stop_request(error: object) -> bool:
    """Return whether the error comes from Ctrl-C, or from a signal to torchrun's agent."""
    return isinstance(error, KeyboardInterrupt) or type(error).__name__ == "SignalException"


def reraise_signal(error: BaseException) -> None:
    """Re-raise an error from one of the job's signal handlers, which can run inside our code."""
    if is_stop_request(error):
        raise error
    handlers = (signal.getsignal(number) for number in signal.valid_signals())
    codes = {_code_of(handler) for handler in handlers if callable(handler)}
    trace = error.__traceback__
    while trace:
        if trace.tb_frame.f_code in codes:
            raise error
        trace = trace.tb_next


def _code_of(handler: object) -> object:
    handler = getattr(handler, "func", handler)  # Unwrap a `functools.partial`.
    return getattr(handler, "__code__", None) or getattr(type(handler).__call__, "__code__", None)


def describe(error: BaseException) -> str:
    try:
        text = str(error)
    except Exception:
        text = "<unprintable>"
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def contain(activity: str, error: Exception) -> None:
    """Warn once that `activity` failed, and let the job go on."""
    reraise_signal(error)
    message = f"{activity} failed: {describe(error)}"
    if path := os.environ.get(ERROR_LOG_VARIABLE):
        frames = "".join(traceback.format_tb(error.__traceback__))
        with suppress(OSError), open(path, "ab", buffering=0) as log:
            log.write(f"{message}\n{frames}\0".encode(errors="replace"))
    warn_once(message, key=activity)


class Guard:
    """A block whose failure is reported once and then ignored. Never run the job's code in one."""

    __slots__ = ("_activity",)

    def __init__(self, activity: str) -> None:
        self._activity = activity

    def __enter__(self) -> None:
        pass

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        if not isinstance(error, Exception):
            return False
        contain(self._activity, error)
        return True


def count_dropped(signal: Signal, reason: str, count: int = 1) -> None:
    if count:
        _drops.append((signal, reason, count))


def take_dropped() -> list[tuple[Signal, str, int]]:
    return take(_drops, len(_drops))


def on_own_thread() -> bool:
    return threading.current_thread().name.startswith(THREAD_PREFIX)

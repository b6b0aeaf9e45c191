"""How rankscope's own trouble is kept from the job: contained, counted and reported once."""

import threading
from collections import deque
from types import TracebackType

from rankscope._core.records import Signal

THREAD_PREFIX = "rankscope-"
_MAX_WARNINGS = 200

_warned: set[object] = set()
# Appending is atomic, so any thread or signal handler can count without a lock.
_drops: deque[tuple[Signal, str, int]] = deque()


def warn_once(message: str, key: object = None) -> None:
    """Log `message`, unless a message with the same `key` (by default, itself) came before."""
    key = message if key is None else key
    if key in _warned or len(_warned) >= _MAX_WARNINGS:
        return
    _warned.add(key)
    warn(message)


def warn(message: str) -> None:
    # Not `warnings.warn`, which raises into the job under `-W error`.
    import logging

    from rankscope._core.text import printable

    try:
        logging.getLogger("rankscope").warning("rankscope: %s", printable(message))
    except Exception as error:
        reraise_signal(error)


def reraise_signal(error: BaseException) -> None:
    """Let torch's `SignalException` pass. It is an `Exception`, and it surfaces anywhere."""
    if type(error).__name__ == "SignalException":
        raise error


def describe(error: BaseException) -> str:
    try:
        text = str(error)
    except Exception:
        text = "<unprintable>"
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def contain(activity: str, error: Exception) -> None:
    reraise_signal(error)
    warn_once(f"{activity} failed: {describe(error)}", key=activity)


class Guard:
    """A block whose failure is reported once and goes no further. Keep the job's code outside."""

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
    return [_drops.popleft() for _ in range(len(_drops))]


def on_own_thread() -> bool:
    return threading.current_thread().name.startswith(THREAD_PREFIX)

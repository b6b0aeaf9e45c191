"""Starting threads and waiting for them, without any lock that a signal handler could find held."""

import threading
import time
from collections.abc import Callable
from queue import Empty, SimpleQueue

from rankscope._base.errors import THREAD_PREFIX
from rankscope._base.interpreter import patching

Condition = Callable[[], bool]

# Even with steady progress, a wait ends after this many timeouts.
_MAX_EXTENSIONS = 15
_WORK_SLICE_S = 0.0003


class _OwnThread(threading.Thread):
    """A thread of rankscope's. It is hidden from a job that joins or counts all of its threads."""


def _without_own(list_all: Callable[[], list[threading.Thread]]) -> list[threading.Thread]:
    return [thread for thread in list_all() if not isinstance(thread, _OwnThread)]


def start_thread(name: str, target: Callable[[], None]) -> threading.Thread:
    if patching.first_time("threading", "enumerate"):
        patching.wrap_in_place(threading.enumerate, _without_own)
        patching.wrap_in_place(threading.active_count, lambda _: len(threading.enumerate()))
    thread = _OwnThread(target=target, name=THREAD_PREFIX + name, daemon=True)
    thread.start()
    return thread


class Wakeup:
    """Wakes one thread. Unlike `threading.Event`, it can be set from a signal handler."""

    def __init__(self) -> None:
        self._signals: SimpleQueue[None] = SimpleQueue()

    def set(self) -> None:
        if self._signals.empty():
            self._signals.put(None)

    def wait(self, timeout: float | None = None) -> None:
        try:
            self._signals.get(timeout=None if timeout is None else max(timeout, 0))
        except Empty:
            pass


class Completion:
    """Marks work that another thread was asked to do. Calling it returns whether it is done."""

    done = False

    def __call__(self) -> bool:
        return self.done


class Deadline:
    """One time limit shared by several waits. It restarts whenever `progress` changes."""

    def __init__(self, timeout: float, progress: Callable[[], int] = int) -> None:
        self._timeout = timeout
        self._progress = progress
        self._seen = progress()
        now = self._waited_until = time.monotonic()
        self._end = now + timeout
        self._latest = now + timeout * _MAX_EXTENSIONS

    def wait(self, *conditions: Condition) -> bool:
        # Only time spent waiting counts, and not what the job does between two waits.
        idle = time.monotonic() - self._waited_until
        self._end, self._latest = self._end + idle, self._latest + idle
        try:
            return self._poll(conditions)
        finally:
            self._waited_until = time.monotonic()

    def _poll(self, conditions: tuple[Condition, ...]) -> bool:
        pause = 0.0005
        while not all(condition() for condition in conditions):
            now = time.monotonic()
            if (progress := self._progress()) != self._seen:
                self._seen = progress
                self._end = min(now + self._timeout, self._latest)
            if now >= self._end:
                return False
            time.sleep(min(pause, self._end - now))
            pause = min(pause * 2, 0.01)
        return True


class Pacer:
    """Background work calls this often, to release the GIL every 0.3 ms.

    Otherwise the job's thread would wait for Python's whole switch interval of 5 ms.
    """

    def __init__(self) -> None:
        self.hurried = False
        self._due = 0.0

    def __call__(self) -> None:
        if not self.hurried and time.perf_counter() > self._due:
            time.sleep(1e-5)
            self._due = time.perf_counter() + _WORK_SLICE_S

"""Running one last action on SIGTERM, without changing how the process ends."""

import _signal
import ctypes
import os
import signal
import threading
from collections.abc import Callable
from types import FrameType

from rankscope._base.errors import Guard
from rankscope._base.threads import start_thread
from rankscope._telemetry.registry import outside_fold

# Python's `signal` module neither sees handlers set from C nor works off the main thread.
_get_c_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
_set_c_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(
    ("PyOS_setsig", ctypes.pythonapi)
)


class _LikeDefault(int):
    """A handler that `signal.getsignal` reports as `SIG_DFL`, being an int of that value.

    Frameworks chain to, or defer to, any handler that they find. They must not find this one.
    """

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if _watch:
            outside_fold(_watch.die)


class _Watch:
    def __init__(self, before_death: Callable[[], None], flush: Callable[[], object]) -> None:
        self._before_death = before_death
        self._flush = flush
        self._dying = threading.RLock()
        self._has_acted = self.stood_in = False
        self.pipe: tuple[int, ...] = ()

    def replace_default(self) -> None:
        # A Python handler cannot run while the main thread is inside a collective. The wake-up
        # descriptor is written at once, so a thread of ours can act in its place.
        self.pipe = os.pipe()
        os.set_blocking(self.pipe[1], False)
        taken = signal.set_wakeup_fd(self.pipe[1], warn_on_full_buffer=False)
        if taken != -1:
            signal.set_wakeup_fd(taken)
            return
        self.stood_in = True
        start_thread("sigterm", self._listen)
        _signal.signal(signal.SIGTERM, _LikeDefault(signal.SIG_DFL))

    def precede(self, handler: Callable[[int, FrameType | None], object]) -> None:
        def flush_first(number: int, frame: FrameType | None) -> object:
            with Guard("flushing on SIGTERM"):
                self._flush()
            return handler(number, frame)

        signal.signal(signal.SIGTERM, flush_first)

    def _listen(self) -> None:
        while numbers := os.read(self.pipe[0], 256):
            if signal.SIGTERM in numbers:
                if stands_in_for_default():
                    self.die()
                with Guard("flushing on SIGTERM"):
                    self._flush()

    def die(self) -> None:
        with self._dying:
            if self._has_acted:  # A second signal, while the first is being handled.
                return
            self._has_acted = True
            try:
                self._before_death()
            finally:
                _set_c_handler(signal.SIGTERM, None)
                os.kill(os.getpid(), signal.SIGTERM)


_watch: _Watch | None = None
_forking = threading.local()


def stands_in_for_default() -> bool:
    return isinstance(_signal.getsignal(signal.SIGTERM), _LikeDefault)


def needs_watching() -> bool:
    """True at first, and again if the job has put the real default back after a handler."""
    return _watch is None or (_watch.stood_in and _get_c_handler(signal.SIGTERM) is None)


def watch(before_death: Callable[[], None], flush: Callable[[], object], forked: bool) -> None:
    """Call `before_death` if SIGTERM is about to end the process, or `flush` if it is handled."""
    global _watch
    if threading.current_thread() is not threading.main_thread() or not needs_watching():
        return
    unwatch()
    handler = signal.getsignal(signal.SIGTERM)
    _watch = _Watch(before_death, flush)
    if _get_c_handler(signal.SIGTERM) is None:
        if os.getpid() != 1:  # The kernel spares a container's first process.
            _watch.replace_default()
    elif callable(handler) and not forked:  # A DataLoader's fork has a C handler over Python's.
        _watch.precede(handler)


def unwatch() -> None:
    """Put the default back, if it is ours that is in place."""
    global _watch
    if not _watch or threading.current_thread() is not threading.main_thread():
        return
    if stands_in_for_default():
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if _watch.pipe:
        current = signal.set_wakeup_fd(-1)
        if current != _watch.pipe[1]:
            signal.set_wakeup_fd(current)
        os.close(_watch.pipe[1])
    _watch = None


def _before_fork() -> None:
    # Until the child has let go of the pipe, a signal for it would wake the parent's thread.
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])


def _after_fork() -> None:
    if signal.SIGTERM not in getattr(_forking, "mask", ()):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])


def _in_child() -> None:
    unwatch()
    _after_fork()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)

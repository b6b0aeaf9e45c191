"""Flushing on a fatal signal, without changing how the process ends."""

import _signal
import ctypes
import os
import select
import signal
import sys
import threading
from collections.abc import Callable
from posix import _exit as exit_at_once
from types import FrameType
from typing import Any

from rankscope._base.errors import Guard
from rankscope._base.interpreter import patching
from rankscope._base.job import identity
from rankscope._base.system.descriptors import SharedFile, inode, move_aside
from rankscope._base.system.threads import start_thread
from rankscope._telemetry.registry import outside_fold

# Python's `signal` module neither sees handlers set from C nor works off the main thread.
_get_c_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
_set_c_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(
    ("PyOS_setsig", ctypes.pythonapi)
)
# A scheduler sends these signals to warn a job. They kill torchrun's agent, which has no handler
# for them.
_AGENT_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP, signal.SIGXCPU)
_forking = threading.local()
_watcher: "_SignalWatcher | None" = None


class _HiddenHandler(int):
    """A signal handler that `signal.getsignal` reports as `SIG_DFL`, being an int of that value.

    Frameworks call any handler that they find, or install none of their own, so ours must be
    hidden.
    """

    pipe: SharedFile
    """It closes when this handler is freed, which tells the supervisor that the job replaced it."""

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if watcher := _watcher:
            outside_fold(lambda: watcher.die(number))


def stands_in_for_default(number: int = signal.SIGTERM) -> bool:
    """Return whether our handler is the signal's Python handler."""
    return isinstance(_signal.getsignal(number), _HiddenHandler)


def sigterm_pipe() -> tuple[int, tuple[int, ...]] | None:
    """Return the descriptor and inode of our SIGTERM handler's pipe, if the handler is in place."""
    handler, watcher = _signal.getsignal(signal.SIGTERM), _watcher
    if not (
        watcher and isinstance(handler, _HiddenHandler) and watcher.is_in_place(signal.SIGTERM)
    ):
        return None
    return handler.pipe.descriptor, inode(handler.pipe.descriptor)


def _is_loader_worker() -> bool:
    data = sys.modules.get("torch.utils.data")
    return getattr(data, "get_worker_info", lambda: None)() is not None


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


class _SignalWatcher:
    """Handles signals on a thread, since a Python handler cannot run during a collective.

    Python writes each signal's number to the wake-up descriptor at once, and the thread reads it. A
    process has only one such descriptor, and event loops use it too, so the bytes are passed on to
    the job's.
    """

    def __init__(self, before_death: Callable[[int], None], flush: Callable[[], object]) -> None:
        self._before_death, self._flush = before_death, flush
        self._dying = threading.RLock()
        self._has_acted = False
        self._python_handler: int | None = None
        self.numbers = {signal.SIGTERM}
        self.job_wakeup_fd = -1
        self.reader, self.writer = map(move_aside, os.pipe())
        os.set_blocking(self.writer, False)
        start_thread("signals", self._listen)
        patching.wrap_builtin(signal, "set_wakeup_fd", _set_wakeup_fd)

    def arm(self) -> None:
        """Take the wake-up descriptor, and handle those signals that have no handler."""
        taken = _signal.set_wakeup_fd(self.writer, warn_on_full_buffer=False)
        if taken != self.writer:
            self.job_wakeup_fd = taken
        if identity.process_kind() == "agent":
            self.numbers.update(_AGENT_SIGNALS)
        for number in self.numbers:
            if _get_c_handler(number) is None:
                self._stand_in(number)

    def _stand_in(self, number: int) -> Any:
        handler = _HiddenHandler(signal.SIG_DFL)
        handler.pipe = SharedFile()
        if number == signal.SIGTERM and identity.assignment():
            handler.pipe.descriptor = move_aside(os.dup(self.reader))
        previous = _signal.signal(number, handler)
        self._python_handler = _get_c_handler(number)
        return previous

    def is_in_place(self, number: int) -> bool:
        return stands_in_for_default(number) and _get_c_handler(number) == self._python_handler

    def precede_handler(self) -> None:
        """If the job already has a SIGTERM handler, make it flush first."""
        c_handler, handler = _get_c_handler(signal.SIGTERM), signal.getsignal(signal.SIGTERM)
        if c_handler in (None, signal.SIG_IGN):
            return
        # torch gives a loader's worker a C handler, which exits without a chance to flush.
        if _is_loader_worker():
            previous = self._stand_in(signal.SIGTERM)
            # The handler was a Python one of the job's, so put it back.
            if c_handler == self._python_handler:
                _signal.signal(signal.SIGTERM, previous)
        elif callable(handler) and not identity.is_fork():

            def flush_first(number: int, frame: FrameType | None) -> object:
                self._flush_guarded()
                return handler(number, frame)

            signal.signal(signal.SIGTERM, flush_first)

    def needs_arming(self) -> bool:
        """Return True if the job has removed its own handler and restored the default."""
        c_handler = _get_c_handler(signal.SIGTERM)
        if c_handler != self._python_handler and stands_in_for_default() and _is_loader_worker():
            # torch has installed its C handler over ours, so put ours back.
            _set_c_handler(signal.SIGTERM, self._python_handler)
            return False
        return c_handler is None

    def _flush_guarded(self) -> None:
        with Guard("flushing on SIGTERM"):
            self._flush()

    def _listen(self) -> None:
        # Poll first. A blocking read would empty the pipe even while another thread holds the GIL,
        # and the supervisor could then not see that a signal is waiting.
        poller = select.poll()
        poller.register(self.reader, select.POLLIN)
        with Guard("listening for signals"):
            while poller.poll()[0][1] & select.POLLIN and (numbers := os.read(self.reader, 256)):
                self._act_on(numbers)

    def _act_on(self, numbers: bytes) -> None:
        try:
            os.write(self.job_wakeup_fd, numbers)
        except OSError:
            pass  # The job has no such descriptor, or it is full and will wake the job anyway.
        for number in self.numbers.intersection(numbers):
            if self.is_in_place(number):
                self.die(number)
            elif number == signal.SIGTERM:
                with Guard("flushing on SIGTERM"):
                    start_thread("flush", self._flush_guarded)

    def die(self, number: int) -> None:
        """Flush, and then let the signal end the process as it would have without us."""
        with self._dying:
            if self._has_acted:  # A second signal came while the first was being handled.
                return
            self._has_acted = True
            try:
                self._before_death(number)
            finally:
                # torch's own handler also ends a loader's worker with status 0.
                if _is_loader_worker():
                    exit_at_once(0)
                _set_c_handler(number, None)
                os.kill(os.getpid(), number)


def _set_wakeup_fd(original: Callable[..., int], descriptor: int, /, **options: Any) -> int:
    """Replace `signal.set_wakeup_fd`: note the job's descriptor, and keep ours installed."""
    previous = original(descriptor, **options)
    if watcher := _watcher:
        original(watcher.writer, warn_on_full_buffer=False)
        if previous == watcher.writer:
            previous = watcher.job_wakeup_fd
        watcher.job_wakeup_fd = descriptor
    return previous


def needs_watching() -> bool:
    return _watcher is None or _watcher.needs_arming()


def watch(before_death: Callable[[int], None], flush: Callable[[], object]) -> None:
    """Call `before_death` if SIGTERM is about to end the process, or `flush` if it is handled."""
    global _watcher
    # Process 1 of a container is not killed by SIGTERM, so it needs no handler.
    if not _on_main_thread() or os.getpid() == 1:
        return
    if _watcher is None:
        _watcher = _SignalWatcher(before_death, flush)
        _watcher.precede_handler()
    _watcher.arm()


def unwatch(in_child: bool = False) -> None:
    """Remove our signal handlers, and give the wake-up descriptor back to the job."""
    global _watcher
    if not (watcher := _watcher) or not _on_main_thread():
        return
    _watcher = None
    for number in filter(stands_in_for_default, watcher.numbers):
        signal.signal(number, signal.SIG_DFL)
    with Guard("letting go of signals"):
        taken = _signal.set_wakeup_fd(-1)
        os.close(watcher.writer)
        if in_child:  # In the parent, the listening thread is still reading it.
            os.close(watcher.reader)
        _signal.set_wakeup_fd(watcher.job_wakeup_fd if taken == watcher.writer else taken)


def _before_fork() -> None:
    # Block the signals during a fork. Until the child has closed the pipe, a signal to the child
    # would wake the parent's thread.
    numbers = _watcher.numbers if _watcher else set()
    _forking.blocked = numbers - signal.pthread_sigmask(signal.SIG_BLOCK, numbers)


def _after_fork() -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, getattr(_forking, "blocked", ()))


def _in_child() -> None:
    unwatch(in_child=True)
    _after_fork()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)

"""What runs inside each worker, with no change to its script."""

import faulthandler
import os
import sys
import time
import traceback
from collections.abc import Callable
from types import TracebackType
from typing import Any

from rankscope._base import identity, names
from rankscope._base.errors import Guard, describe
from rankscope._base.records import ERROR
from rankscope._base.settings import Options
from rankscope._base.state import process
from rankscope._base.values import shorten
from rankscope._export.journal.layout import try_lock
from rankscope._instruments import eventlog
from rankscope._launchers.torchrun import exchange
from rankscope._launchers.torchrun.worker.monitor import Monitor
from rankscope._telemetry import runtime

BOOT_DIRECTORY = os.path.join(os.path.dirname(__file__), "boot")
_CREATE = os.O_RDWR | os.O_CREAT


class Worker:
    def __init__(self, path: str, pulse_file: int) -> None:
        self._path = path
        self._pid = os.getpid()
        self._ended = False
        identity.become("worker")
        runtime.apply(Options())  # Forget whatever was inherited from the agent.
        if os.path.exists(path + exchange.END_SUFFIX):  # An earlier command of a shell script.
            os.unlink(path + exchange.END_SUFFIX)
        self._monitor = Monitor(pulse_file)
        self._print_exception = sys.excepthook
        sys.excepthook = self._on_uncaught
        process.on_exit.append(self._on_exit)
        if not faulthandler.is_enabled():
            faulthandler.enable(2)
        if exchange.STACK_SIGNAL:
            stack_file = os.open(path + exchange.STACK_SUFFIX, _CREATE | os.O_APPEND, 0o600)
            faulthandler.register(exchange.STACK_SIGNAL, stack_file, all_threads=False)

    def _on_uncaught(
        self, kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        self.end(error)
        self._print_exception(kind, error, trace)

    def _on_exit(self, terminated: int | None) -> None:
        if not terminated:
            # Set by the interpreter, even if the script has replaced our hook with its own.
            self.end(getattr(sys, "last_value", None))

    def end(self, error: BaseException | None) -> None:
        if self._ended or os.getpid() != self._pid:
            return
        self._ended = True
        with Guard("recording the end of the worker"):
            ending = exchange.End(time.time())
            if error is not None and not isinstance(error, SystemExit):
                ending = _record_exception(error, ending.time)
            descriptor = os.open(self._path + exchange.END_SUFFIX, _CREATE, 0o600)
            exchange.write(descriptor, ending)
            os.close(descriptor)
            self._monitor.beat()


def _record_exception(error: BaseException, when: float) -> exchange.End:
    frames = [
        (frame.f_code.co_filename, line, frame.f_code.co_name)
        for frame, line in traceback.walk_tb(error.__traceback__)
    ]
    if isinstance(error, SyntaxError) and error.filename and error.lineno:
        frames.append((error.filename, error.lineno, ""))
    ending = exchange.End(
        when,
        type(error).__name__,
        shorten(describe(error).partition(": ")[2], 4096),
        exchange.locate(frames),
        shorten("".join(traceback.format_exception(error)), 32_768),
    )
    keys = (names.EXCEPTION_TYPE, names.EXCEPTION_MESSAGE, names.LOCATION, names.STACKTRACE)
    eventlog.emit(
        names.WORKER_EXCEPTION,
        dict(zip(keys, ending[1:], strict=True)),
        milliseconds=when * 1000,
        body=describe(error),
        severity=ERROR,
    )
    return ending


def start() -> Worker | None:
    """Make this process the rank's worker, unless another process already is."""
    with Guard("observing this worker"):
        if assigned := identity.assignment():
            pulse_file = os.open(assigned.exchange_path + exchange.PULSE_SUFFIX, _CREATE, 0o600)
            if try_lock(pulse_file):
                return Worker(assigned.exchange_path, pulse_file)
            os.close(pulse_file)
    return None


class Entry:
    """A function entry point, observed. It gets its variables too late for `sitecustomize`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self.__qualname__ = getattr(function, "__qualname__", type(function).__qualname__)
        self.__name__ = self.__qualname__.rpartition(".")[2]

    def __call__(self, *args: Any) -> Any:
        with Guard("unbuffering output"):
            sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
        worker, error = start(), None
        try:
            return self._function(*args)
        except BaseException as raised:
            error = raised
            raise
        finally:
            if worker:
                worker.end(error)
                # torch is about to point the streams back at the console, or kill this process.
                runtime.flush()

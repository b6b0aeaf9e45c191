"""A function entry point, observed. It gets its variables too late for `sitecustomize`."""

import sys
from collections.abc import Callable
from typing import Any

from rankscope._base.errors import Guard
from rankscope._telemetry import runtime


class Entry:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self.__qualname__ = getattr(function, "__qualname__", type(function).__qualname__)
        self.__name__ = self.__qualname__.rpartition(".")[2]

    def __call__(self, *args: Any) -> Any:
        worker = error = None
        with Guard("observing this worker"):
            from rankscope._probes.worker import start

            worker = start()
            sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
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

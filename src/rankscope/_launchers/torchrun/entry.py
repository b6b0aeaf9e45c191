"""Observing a worker whose entry point is a function.

torch sets its variables after Python has started, which is too late for our `sitecustomize`.
"""

import os
from collections.abc import Callable
from typing import Any

from rankscope._base.errors import Guard
from rankscope._model import codec
from rankscope._telemetry import runtime

# The paths of our pipes, by stream. torch can redirect a function's output only to a seekable file.
PIPES_VARIABLE = "_RANKSCOPE_PIPES"


def _write_to_pipes() -> None:
    for name, path in codec.from_json(dict[str, str], os.environ.pop(PIPES_VARIABLE, "{}")).items():
        with open(path, "wb") as pipe:
            os.dup2(pipe.fileno(), {"stdout": 1, "stderr": 2}[name])


class ObservedEntrypoint:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self.__qualname__ = getattr(function, "__qualname__", type(function).__qualname__)
        self.__name__ = self.__qualname__.rpartition(".")[2]

    def __call__(self, *args: Any) -> Any:
        worker = error = None
        with Guard("observing this worker"):
            from rankscope._probes.worker import start

            _write_to_pipes()
            worker = start()
        try:
            return self._function(*args)
        except BaseException as raised:
            error = raised
            raise
        finally:
            if worker:
                worker.end(error)
                runtime.flush()  # torch may be about to kill this process.

"""A function entry point, observed. It gets its variables too late for `sitecustomize`."""

import json
import os
from collections.abc import Callable
from typing import Any

from rankscope._base.errors import Guard
from rankscope._telemetry import runtime

# torch redirects a function's streams only to what it can seek in, so we open the pipes ourselves.
PIPES_VARIABLE = "_RANKSCOPE_PIPES"


def _write_to_pipes() -> None:
    for name, path in json.loads(os.environ.pop(PIPES_VARIABLE, "{}")).items():
        with open(path, "wb") as pipe:
            os.dup2(pipe.fileno(), {"stdout": 1, "stderr": 2}[name])


class Entry:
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

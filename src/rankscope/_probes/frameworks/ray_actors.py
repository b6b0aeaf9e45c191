"""A Ray actor waits between its calls, and may run them on another thread than its `__init__`."""

import threading
from types import ModuleType
from typing import Any

from rankscope._base.interpreter import patching
from rankscope._base.state import process
from rankscope._probes.timing import tracker


class _Calls:
    def __init__(self) -> None:
        self._state_before: int | None = None
        """Set between two calls. It never is for a training that has a thread of its own."""

    def on_end(self, *args: Any, **kwargs: Any) -> None:
        if self._state_before is None:
            self._state_before = tracker.current.enter_wait()

    def on_start(self, *args: Any, **kwargs: Any) -> None:
        state, self._state_before, current = self._state_before, None, tracker.current
        if state is not None and current.thread:
            if current.thread != threading.get_ident():
                current.thread = process.training_thread = threading.get_ident()
            current.switch(state)


def observe(module: ModuleType) -> None:
    """Ray calls these two methods around each task."""
    calls = _Calls()
    patching.observe(module.Worker, "record_task_log_start", before=calls.on_start)
    patching.observe(module.Worker, "record_task_log_end", before=calls.on_end)

"""Delivering the last telemetry when the process ends: at exit, on `exec`, or on a fatal signal."""

from __future__ import annotations

import atexit
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from rankscope._base.errors import Guard
from rankscope._base.interpreter import patching
from rankscope._base.settings import Settings
from rankscope._base.state import process
from rankscope._telemetry.state import running

if TYPE_CHECKING:
    from rankscope._base.system.threads import Deadline

# All flushes at exit share one deadline, so that their waits do not add up.
_deadline: Deadline | None = None


def is_exiting() -> bool:
    return _deadline is not None


def install_hooks() -> None:
    if patching.first_time("atexit", "wind down"):
        # Exit handlers run in reverse order. This one runs while the providers that the application
        # has made so far are still open. `end`, registered at import, sends what comes after it.
        atexit.register(_wind_down)
    # These functions skip exit handlers, and every forked `multiprocessing` worker calls `_exit`.
    patching.wrap_builtin(os, "_exit", _exit)
    patching.wrap_builtin(os, "execv", _exec)
    patching.wrap_builtin(os, "execve", _exec)


def end(fatal_signal: int | None = None) -> None:
    """Flush for the last time, and tell the user what did not arrive."""
    with Guard("flushing at exit"):
        _wind_down(fatal_signal)
        if pipeline := running.pipeline:
            for source in list(process.sources):
                source.abandon()
            pipeline.account()
        elif process.sources:
            _finish_sources()


def flush_on_signal() -> None:
    """Flush on a SIGTERM that the job handles itself, since a SIGKILL often follows."""
    if pipeline := running.pipeline:
        pipeline.flush(pipeline.deadline(pipeline.settings.shutdown_timeout), on_signal=True)


def _wind_down(fatal_signal: int | None = None) -> None:
    global _deadline
    while process.on_exit:
        with Guard("recording the end of the process"):
            process.on_exit.pop()(fatal_signal)
    if pipeline := running.pipeline:
        if _deadline is None:
            fixed_timeout = pipeline.settings.shutdown_timeout if fatal_signal else None
            _deadline = pipeline.deadline(fixed_timeout)
        pipeline.wind_down(_deadline, on_signal=bool(fatal_signal))


def _finish_sources() -> None:
    """Let the log tailers print their last lines, although nothing is being exported."""
    from rankscope._base.system.threads import Deadline

    sources = process.sources
    for source in list(sources):
        source.finish()
    timeout = (running.settings or Settings()).shutdown_timeout
    deadline = Deadline(timeout, lambda: sum(each.progress for each in list(sources)))
    deadline.wait(lambda: not sources)


def _exit(original: Callable[[int], None], status: int) -> None:
    try:
        process.exit_status = status
        end()
    finally:
        original(status)


def _exec(original: Callable[..., None], path: Any, *args: Any, **kwargs: Any) -> None:
    with Guard("flushing before exec"):
        # `execvp` calls this for every folder on the PATH, so flush only if the program is there.
        if (pipeline := running.pipeline) and (isinstance(path, int) or os.access(path, os.X_OK)):
            pipeline.wind_down(pipeline.deadline(None))
            pipeline.account()
    original(path, *args, **kwargs)


def _in_child() -> None:
    global _deadline
    _deadline = process.exit_status = None
    process.on_exit.clear()


atexit.register(end)
os.register_at_fork(after_in_child=_in_child)

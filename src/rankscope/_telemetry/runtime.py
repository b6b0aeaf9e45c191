"""Starting, replacing and stopping the process's one pipeline.

The pipeline starts at the job's first call. Its modules are imported only then, so that
`import rankscope` stays quick.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from rankscope._base.errors import Guard, take_dropped
from rankscope._base.interpreter import patching
from rankscope._base.masking import secrets
from rankscope._base.settings import Options, Settings, resolve, sdk_disabled
from rankscope._base.state import process
from rankscope._base.system.forks import ForkLock
from rankscope._export.destinations import KNOWN
from rankscope._telemetry import exits, hint
from rankscope._telemetry.state import running

if TYPE_CHECKING:
    from rankscope._export.destination import Destination
    from rankscope._telemetry.pipeline import Pipeline

# Starting a pipeline imports modules, so a fork has to wait until it is done.
_lock = ForkLock()
_options = Options()
_starting_thread: int | None = None
# Whether the job's next call has to run `_recheck`.
_needs_recheck = False
# The environment that a launcher started the pipeline with. None once the job has used it.
_variables_at_start: set[tuple[str, str]] | None = None


# Getting the pipeline


def current() -> Pipeline | None:
    """Return the pipeline, starting it if need be. None if telemetry has nowhere to go."""
    if running.settings is None:
        _start()
    elif _needs_recheck:
        _recheck()
    return running.active


def started() -> Pipeline | None:
    """Like `current`, but never starts the pipeline. It is for rankscope's threads and probes."""
    return running.active


def routing() -> Pipeline | None:
    """Return the pipeline for a call that names its own destination. None if the SDK is off."""
    if current() is None and running.pipeline is None and not sdk_disabled():
        with _lock:
            if running.pipeline is None and running.settings is not None:
                _install(running.settings, _build(running.settings))
    return running.pipeline


def settled() -> bool:
    """Return whether the settings have been read."""
    return running.settings is not None


def options() -> Options:
    return _options


# Starting


def apply(new_options: Options) -> Pipeline | None:
    """Flush and stop the running pipeline, and start one with these options."""
    global _options, _variables_at_start
    with _lock:
        _stop(None, finish_sources=False)
        _options, _variables_at_start = new_options, None
        return current()


def start_for_job() -> None:
    """Start before the job's first call. Variables that the job sets until then still count."""
    global _variables_at_start, _needs_recheck
    apply(Options())
    _variables_at_start, _needs_recheck = _our_variables(), True


def _our_variables() -> set[tuple[str, str]]:
    found = os.environ.copy().items()
    return {(name, value) for name, value in found if name.startswith(("OTEL_", "RANKSCOPE_"))}


def _start() -> None:
    global _starting_thread
    with _lock:
        # A warning about a setting can reach a log handler that records, and so comes back here.
        if running.settings is not None or _starting_thread == threading.get_ident():
            return
        _starting_thread = threading.get_ident()
        try:
            settings = resolve(_options, KNOWN)
            _install(settings, _build(settings) if settings.active else None)
            if not settings.active:
                hint.give(_options)
        finally:
            _starting_thread = None


def _recheck() -> None:
    """Restart if the job has set one of our variables, or else watch for SIGTERM again."""
    global _variables_at_start, _needs_recheck
    before, _variables_at_start, _needs_recheck = _variables_at_start, None, False
    # A missing variable is no change, since accelerate clears the environment and restores it.
    if before is not None and not _our_variables() <= before:
        apply(_options)
    elif running.pipeline and running.pipeline.settings.handle_signals:
        _watch_signals()


def _build(settings: Settings) -> Pipeline | None:
    with Guard("starting telemetry"):
        from rankscope._telemetry import termination, unwatched
        from rankscope._telemetry.pipeline import Pipeline

        exits.install_hooks()
        watch_for_secrets()
        unwatched.follow()
        pipeline = Pipeline(settings)
        pipeline.before_collect.append(unwatched.find_group)
        if settings.handle_signals:
            _watch_signals()
            pipeline.before_collect.append(_check_signals)
        else:
            termination.unwatch()
        return pipeline
    return None


def _install(settings: Settings | None, pipeline: Pipeline | None) -> None:
    process.masker = pipeline.masker if pipeline else None
    running.pipeline = pipeline
    running.active = pipeline if settings and settings.active else None
    running.settings = settings
    for notify in process.on_change:
        notify()


@contextmanager
def diverted(destination: Destination) -> Iterator[Pipeline]:
    """Send everything to `destination` alone within the block, and then restore the pipeline."""
    from rankscope._telemetry.pipeline import Pipeline

    settings = Settings(destinations=("capture",), secret_patterns=_options.secret_patterns)
    with _lock:
        watch_for_secrets()
        before = (running.settings, running.pipeline)
        pipeline = Pipeline(settings, only=destination)
        _install(settings, pipeline)
    try:
        yield pipeline
    finally:
        with _lock:
            if running.pipeline is pipeline:
                pipeline.flush(pipeline.deadline(None))
                _install(*before)
            pipeline.close()


# Flushing and stopping


def flush(timeout: float | None = None) -> bool:
    """Deliver what has been recorded so far, waiting at most `timeout` seconds.

    With no timeout, it waits as exit does: until `RANKSCOPE_SHUTDOWN_TIMEOUT` passes without
    progress. Returns True only if all was delivered and nothing was lost since the last flush.
    """
    pipeline = running.pipeline
    return pipeline is None or pipeline.flush(pipeline.deadline(timeout))


def shutdown(timeout: float | None = None) -> bool:
    """Close open spans, flush, and stop rankscope's threads. Later use starts them again."""
    with _lock:
        return _stop(timeout, finish_sources=True)


def _stop(timeout: float | None, finish_sources: bool) -> bool:
    pipeline, delivered = running.pipeline, True
    if pipeline:
        deadline = pipeline.deadline(timeout)
        if finish_sources:
            delivered = pipeline.wind_down(deadline)
        else:
            pipeline.tracer.end_all()
            delivered = pipeline.flush(deadline)
    _install(None, None)
    if pipeline:
        pipeline.close()
    return delivered


# Following signals, secrets and forks


def _watch_signals() -> None:
    from rankscope._telemetry import termination

    with Guard("watching for SIGTERM"):
        termination.watch(exits.end, exits.flush_on_signal)
    _check_signals()


def _check_signals(pace: object = None) -> None:
    """Leave a missing SIGTERM handler to the job's next call: only the main thread can set one."""
    from rankscope._telemetry import termination

    global _needs_recheck
    if termination.needs_watching() and os.getpid() != 1:
        _needs_recheck = True


def watch_for_secrets() -> None:
    """Learn the secrets in the environment and command line, and those that the job sets later."""
    patching.wrap_builtin(os, "putenv", _putenv)  # Every write to `os.environ` calls it.
    secrets.learn_from_process()


def _putenv(original: Callable[[Any, Any], None], name: Any, value: Any) -> None:
    original(name, value)
    with Guard("looking for a secret in a new variable"):
        secrets.learn(secrets.in_variable(os.fsdecode(name), os.fsdecode(value)))


def _forget_cleaned_text() -> None:
    if pipeline := running.pipeline:
        pipeline.cleaner.forget()


def _in_child() -> None:
    """Forget the parent's threads, totals and sockets. A child that records starts its own."""
    global _starting_thread, _variables_at_start
    _starting_thread = _variables_at_start = process.training_thread = None
    if running.pipeline:
        running.pipeline.release_after_fork()
    process.sources.clear()
    take_dropped()
    _install(None, None)


process.on_secrets.append(_forget_cleaned_text)
os.register_at_fork(after_in_child=_in_child)

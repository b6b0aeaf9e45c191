"""The process's one pipeline: started on first use, replaced by `configure`, drained at exit."""

from __future__ import annotations

import atexit
import os
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from rankscope._base import settings as config
from rankscope._base.errors import Guard, take_dropped
from rankscope._base.interpreter import patching
from rankscope._base.masking import secrets
from rankscope._base.settings import Options, Settings
from rankscope._base.state import process
from rankscope._base.system.forks import ForkLock
from rankscope._export.destinations import KNOWN, check_destination

if TYPE_CHECKING:
    from rankscope._export.destination import Destination
    from rankscope._telemetry.pipeline import Pipeline

_lock = ForkLock()  # Starting a pipeline imports modules.


def current() -> Pipeline | None:
    """The pipeline for a call that the job makes, or None if telemetry has nowhere to go."""
    if process.settings is None:
        _start()
    elif process.needs_attention:
        _attend()
    return process.active  # type: ignore[no-any-return]


def started() -> Pipeline | None:
    """Like `current`, for our own threads and probes, which must not be the ones to start it."""
    return process.active  # type: ignore[no-any-return]


def settled() -> bool:
    """False while the settings are still being read."""
    return process.settings is not None


def routing() -> Pipeline | None:
    """The pipeline for a call that names its own destination. None if the SDK is disabled."""
    if current() is None and process.pipeline is None and not config.sdk_disabled():
        with _lock:
            if process.pipeline is None and process.settings is not None:
                _install(process.settings, _build(process.settings))
    return process.pipeline  # type: ignore[no-any-return]


def options() -> Options:
    return process.options or Options()


def start_for_job() -> None:
    """Start ahead of the job's first call. Until that call, the job can still set our variables."""
    apply(Options())
    process.variables_at_start = _our_variables()
    process.provisional = process.needs_attention = True


def _our_variables() -> set[tuple[str, str]]:
    found = os.environ.copy().items()
    return {(name, value) for name, value in found if name.startswith(("OTEL_", "RANKSCOPE_"))}


def _start() -> None:
    with _lock:
        # A log handler may record while we warn about a setting.
        if process.settings is not None or process.starting_thread == threading.get_ident():
            return
        process.starting_thread = threading.get_ident()
        try:
            settings = config.resolve(options(), KNOWN)
            _install(settings, _build(settings) if settings.active else None)
        finally:
            process.starting_thread = None


def _attend() -> None:
    # By value, since accelerate clears the environment and then puts it back.
    stale = process.provisional and not _our_variables() <= process.variables_at_start
    process.provisional = process.needs_attention = False
    if stale:
        apply(options())
    else:
        watch_signals()


def _build(settings: Settings) -> Pipeline | None:
    with Guard("starting telemetry"):
        from rankscope._telemetry import termination, unwatched
        from rankscope._telemetry.pipeline import Pipeline

        _patch_process()
        unwatched.follow()
        pipeline = Pipeline(settings, process.sources)
        pipeline.before_collect.append(unwatched.find_group)
        if settings.handle_signals:
            _watch_signals()
            pipeline.before_collect.append(_check_signals)
        else:
            termination.unwatch()
        return pipeline
    return None


def watch_signals() -> None:
    if process.pipeline and process.settings.handle_signals:
        _watch_signals()


def _watch_signals() -> None:
    """Only the main thread can, so on any other this is left for the main thread's next call."""
    from rankscope._telemetry import termination

    with Guard("watching for SIGTERM"):
        termination.watch(_end, _flush_on_signal)
    _check_signals()


def _flush_on_signal() -> None:
    if pipeline := process.pipeline:
        pipeline.flush(pipeline.deadline(pipeline.settings.shutdown_timeout), on_signal=True)


def _check_signals(pace: object = None) -> None:
    from rankscope._telemetry import termination

    process.needs_attention |= termination.needs_watching() and os.getpid() != 1


def _install(settings: Settings | None, pipeline: Pipeline | None) -> None:
    process.pipeline = pipeline
    process.active = pipeline if settings and settings.active else None
    process.settings = settings
    for notify in process.on_change:
        notify()


def configure(
    destination: str | Sequence[str] | None = None,
    *,
    service_name: str | None = None,
    directory: str | os.PathLike[str] | None = None,
    endpoint: str | None = None,
    protocol: str | None = None,
    handle_signals: bool | None = None,
    mask_secrets: bool | None = None,
    secret_patterns: Sequence[str | re.Pattern[str]] = (),
) -> None:
    """Say where telemetry goes. Whatever is left out comes from the environment.

    It may be called again, and functions that were decorated earlier follow it.

    Raises:
        ValueError: if a destination, the endpoint, the protocol or a pattern is not valid.
    """
    destinations = None
    if destination is not None:
        listed = destination.split(",") if isinstance(destination, str) else destination
        if not isinstance(listed, Sequence):
            check_destination(listed)
        destinations = tuple(name.strip() if isinstance(name, str) else name for name in listed)
        for name in destinations:
            check_destination(name)
    if protocol not in (None, *config.PROTOCOLS):
        raise ValueError(
            f"unknown protocol {protocol!r}; choose from {', '.join(config.PROTOCOLS)}"
        )
    if endpoint is not None:
        stated = protocol or os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL", "")
        config.check_endpoint(endpoint, stated)
    if isinstance(secret_patterns, str):
        secret_patterns = [secret_patterns]
    try:
        patterns = tuple(re.compile(pattern) for pattern in secret_patterns)
    except re.error as error:
        raise ValueError(f"secret pattern {error.pattern!r} is not valid: {error}") from None
    folder = None if directory is None else os.fspath(directory)
    apply(
        Options(
            destinations,
            service_name,
            folder,
            endpoint,
            protocol,
            handle_signals,
            mask_secrets,
            patterns,
        )
    )


def apply(new_options: Options) -> Pipeline | None:
    with _lock:
        _retire(None, finish_sources=False)
        process.options, process.provisional = new_options, False
        return current()


def flush(timeout: float | None = None) -> bool:
    """Deliver what has been recorded so far, waiting at most `timeout` seconds.

    With no timeout, it waits as exit does: until `RANKSCOPE_SHUTDOWN_TIMEOUT` passes without
    progress. Returns True only if all was delivered and nothing was lost since the last flush.
    """
    pipeline = process.pipeline
    return pipeline is None or bool(pipeline.flush(pipeline.deadline(timeout)))


def shutdown(timeout: float | None = None) -> bool:
    """Close open spans, flush, and stop rankscope's threads. Later use starts them again."""
    with _lock:
        return _retire(timeout, finish_sources=True)


def _retire(timeout: float | None, finish_sources: bool) -> bool:
    pipeline, delivered = process.pipeline, True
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


@contextmanager
def diverted(destination: Destination) -> Iterator[Pipeline]:
    """Send everything to `destination` alone for a while, and then carry on as before."""
    from rankscope._telemetry.pipeline import Pipeline

    settings = Settings(destinations=("capture",), secret_patterns=options().secret_patterns)
    with _lock:
        watch_for_secrets()
        before = (process.settings, process.pipeline)
        pipeline = Pipeline(settings, process.sources, only=destination)
        _install(settings, pipeline)
    try:
        yield pipeline
    finally:
        with _lock:
            if process.pipeline is pipeline:
                pipeline.flush(pipeline.deadline(None))
                _install(*before)
            pipeline.close()


def _patch_process() -> None:
    if patching.first_time("atexit", "wind down"):
        # Exit handlers run last-in first-out. This one runs while providers that the application
        # made before now are still open; `_end`, registered at import, catches what came after.
        atexit.register(_wind_down)
    # These skip exit handlers, and `_exit` is how every forked `multiprocessing` worker ends.
    patching.wrap_builtin(os, "_exit", _exit)
    patching.wrap_builtin(os, "execv", _exec)
    patching.wrap_builtin(os, "execve", _exec)
    watch_for_secrets()


def watch_for_secrets() -> None:
    patching.wrap_builtin(os, "putenv", _putenv)  # Every write to `os.environ` goes through it.
    secrets.learn_from_process()


def _exit(leave: Callable[[int], None], status: int) -> None:
    try:
        process.exit_status = status
        _end()
    finally:
        leave(status)


def _exec(execute: Callable[..., None], path: Any, *args: Any, **kwargs: Any) -> None:
    with Guard("flushing before exec"):
        # `execvp` tries every folder on the PATH.
        if (pipeline := process.pipeline) and (isinstance(path, int) or os.access(path, os.X_OK)):
            pipeline.wind_down(pipeline.deadline(None))
            pipeline.account()
    execute(path, *args, **kwargs)


def _putenv(putenv: Callable[[Any, Any], None], name: Any, value: Any) -> None:
    putenv(name, value)
    with Guard("looking for a secret in a new variable"):
        secrets.learn(secrets.in_variable(os.fsdecode(name), os.fsdecode(value)))


def _forget_cleaned_text() -> None:
    if pipeline := process.pipeline:
        pipeline.cleaner.forget()


def _wind_down(fatal_signal: int | None = None) -> None:
    while process.on_exit:
        with Guard("recording the end of the process"):
            process.on_exit.pop()(fatal_signal)
    if pipeline := process.pipeline:
        if process.exit_deadline is None:
            firm = pipeline.settings.shutdown_timeout if fatal_signal else None
            process.exit_deadline = pipeline.deadline(firm)
        pipeline.wind_down(process.exit_deadline, on_signal=bool(fatal_signal))


def _end(fatal_signal: int | None = None) -> None:
    sources = process.sources
    with Guard("flushing at exit"):
        _wind_down(fatal_signal)
        if process.pipeline:
            for source in list(sources):
                source.abandon()
            process.pipeline.account()
        elif sources:
            from rankscope._base.system.threads import Deadline

            for source in list(sources):
                source.finish()
            timeout = (process.settings or Settings()).shutdown_timeout
            deadline = Deadline(timeout, lambda: sum(each.progress for each in list(sources)))
            deadline.wait(lambda: not sources)


def _in_child() -> None:
    """Forget the parent's threads, totals and sockets. The child starts afresh if it records."""
    process.exit_deadline = process.starting_thread = None
    process.exit_status = process.training_thread = None
    process.provisional = False
    if process.pipeline:
        process.pipeline.release_after_fork()
    process.sources.clear()
    process.on_exit.clear()
    take_dropped()
    _install(None, None)


process.on_secrets.append(_forget_cleaned_text)
atexit.register(_end)
os.register_at_fork(after_in_child=_in_child)

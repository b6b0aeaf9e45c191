"""The process's one pipeline: started on first use, replaced by `configure`, drained at exit."""

from __future__ import annotations

import atexit
import os
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, NoReturn

from rankscope._base import settings as config
from rankscope._base.errors import Guard, take_dropped
from rankscope._base.forks import ForkLock
from rankscope._base.settings import Options, Settings
from rankscope._export.destinations import check_destination, known_destinations

if TYPE_CHECKING:
    from rankscope._base.threads import Deadline
    from rankscope._export.destination import Destination
    from rankscope._telemetry.pipeline import Pipeline, Source

# Told whenever the pipeline is replaced, so that they drop what they cached from the old one.
on_change: list[Callable[[], None]] = []
# Run once when the process ends, before the last flush. They are told whether SIGTERM ends it.
on_exit: list[Callable[[bool], None]] = []
sources: list[Source] = []

_lock = ForkLock()  # Starting a pipeline imports modules.
_starting = threading.local()
_options = Options()
_settings: Settings | None = None
_pipeline: Pipeline | None = None
_active: Pipeline | None = None
_exit_deadline: Deadline | None = None
_forked = False
_sigterm_unwatched = False
_exit_hooked = False


def current() -> Pipeline | None:
    """The pipeline, or None if telemetry has nowhere to go."""
    if _settings is None:
        _start()
    elif _sigterm_unwatched:
        _watch_sigterm()
    return _active


def started() -> Pipeline | None:
    """Like `current`, for background threads, which must not be the ones to start it."""
    return _active


def settled() -> bool:
    """False while the settings are still being read."""
    return _settings is not None


def routing() -> Pipeline | None:
    """The pipeline for a call that names its own destination. None if the SDK is disabled."""
    if current() is None and _pipeline is None and not config.sdk_disabled():
        with _lock:
            if _pipeline is None and _settings is not None:
                _install(_settings, _build(_settings))
    return _pipeline


def options() -> Options:
    return _options


def _start() -> None:
    global _settings
    with _lock:
        if _settings is not None or getattr(_starting, "now", False):
            return
        _starting.now = True  # A log handler may record while we warn about a setting.
        try:
            settings = config.resolve(_options, known_destinations())
            _install(settings, _build(settings) if settings.active else None)
        finally:
            _starting.now = False


def _build(settings: Settings) -> Pipeline | None:
    with Guard("starting telemetry"):
        from rankscope._telemetry import termination
        from rankscope._telemetry.pipeline import Pipeline

        pipeline = Pipeline(settings, sources)
        _hook_exit()
        if settings.handle_signals:
            _watch_sigterm()
            pipeline.before_collect.append(_check_sigterm)
        else:
            termination.unwatch()
        return pipeline
    return None


def _watch_sigterm() -> None:
    """Only the main thread can, so on any other this is left for the main thread's next call."""
    from rankscope._telemetry import termination

    def flush_in_time() -> bool:
        return flush(_settings.shutdown_timeout if _settings else None)

    with Guard("watching for SIGTERM"):
        termination.watch(lambda: _end(terminated=True), flush_in_time, _forked)
    _check_sigterm()


def _check_sigterm(pace: object = None) -> None:
    global _sigterm_unwatched
    from rankscope._telemetry import termination

    _sigterm_unwatched = termination.needs_watching()


def _install(settings: Settings | None, pipeline: Pipeline | None) -> None:
    global _settings, _pipeline, _active, _sigterm_unwatched
    _sigterm_unwatched &= pipeline is not None
    _pipeline = pipeline
    _active = pipeline if settings and settings.active else None
    _settings = settings
    for notify in on_change:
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
    global _options
    with _lock:
        _retire(None, finish_sources=False)
        _options = new_options
        return current()


def flush(timeout: float | None = None) -> bool:
    """Deliver what has been recorded so far, waiting at most `timeout` seconds.

    With no timeout, it waits as exit does: until `RANKSCOPE_SHUTDOWN_TIMEOUT` passes without
    progress. Returns True only if all was delivered and nothing was lost since the last flush.
    """
    pipeline = _pipeline
    return pipeline is None or pipeline.flush(pipeline.deadline(timeout))


def shutdown(timeout: float | None = None) -> bool:
    """Close open spans, flush, and stop rankscope's threads. Later use starts them again."""
    with _lock:
        return _retire(timeout, finish_sources=True)


def _retire(timeout: float | None, finish_sources: bool) -> bool:
    pipeline, delivered = _pipeline, True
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

    settings = Settings(destinations=("capture",), secret_patterns=_options.secret_patterns)
    with _lock:
        before = (_settings, _pipeline)
        pipeline = Pipeline(settings, sources, only=destination)
        _install(settings, pipeline)
    try:
        yield pipeline
    finally:
        with _lock:
            if _pipeline is pipeline:
                pipeline.flush(pipeline.deadline(None))
                _install(*before)
            pipeline.close()


def _hook_exit() -> None:
    global _exit_hooked
    if _exit_hooked:
        return
    _exit_hooked = True
    # Exit handlers run last-in first-out. This one runs while providers that the application
    # made before now are still open; `_end`, registered at import, catches what came after.
    atexit.register(_wind_down)
    leave = os._exit

    def end_then_leave(status: int) -> NoReturn:
        try:
            _end()
        finally:
            leave(status)

    # It is how every forked `multiprocessing` worker ends, and it skips exit handlers.
    os._exit = end_then_leave


def _wind_down(terminated: bool = False) -> None:
    global _exit_deadline
    while on_exit:
        with Guard("recording the end of the process"):
            on_exit.pop()(terminated)
    if pipeline := _pipeline:
        if _exit_deadline is None:
            firm = pipeline.settings.shutdown_timeout if terminated else None
            _exit_deadline = pipeline.deadline(firm)
        pipeline.wind_down(_exit_deadline)


def _end(terminated: bool = False) -> None:
    with Guard("flushing at exit"):
        _wind_down(terminated)
        if _pipeline:
            for source in list(sources):
                source.abandon()
            _pipeline.account()
        elif sources:
            from rankscope._base.threads import Deadline

            for source in list(sources):
                source.finish()
            timeout = (_settings or Settings()).shutdown_timeout
            deadline = Deadline(timeout, lambda: sum(each.progress for each in list(sources)))
            deadline.wait(lambda: not sources)


def _in_child() -> None:
    """Forget the parent's threads, totals and sockets. The child starts afresh if it records."""
    global _forked, _exit_deadline
    _forked, _exit_deadline = True, None
    if _pipeline:
        _pipeline.release_after_fork()
    sources.clear()
    on_exit.clear()
    take_dropped()
    _install(None, None)


atexit.register(_end)
os.register_at_fork(after_in_child=_in_child)

"""The public `configure`, which checks its arguments and restarts the pipeline with them."""

import os
import re
from collections.abc import Sequence

from rankscope._base.settings import Options
from rankscope._export.destinations import check_destination
from rankscope._export.otlp.targets import PROTOCOLS, check_endpoint
from rankscope._telemetry import runtime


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
    if protocol not in (None, *PROTOCOLS):
        raise ValueError(f"unknown protocol {protocol!r}; choose from {', '.join(PROTOCOLS)}")
    if endpoint is not None:
        stated = protocol or os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL", "")
        check_endpoint(endpoint, stated)
    if isinstance(secret_patterns, str):
        secret_patterns = [secret_patterns]
    try:
        patterns = tuple(re.compile(pattern) for pattern in secret_patterns)
    except re.error as error:
        raise ValueError(f"secret pattern {error.pattern!r} is not valid: {error}") from None
    folder = None if directory is None else os.fspath(directory)
    runtime.apply(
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

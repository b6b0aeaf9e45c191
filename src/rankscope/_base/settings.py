"""Settings from `configure` and the environment. A bad variable gives a warning, not an error."""

import math
import os
import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

from rankscope._base.errors import warn_once
from rankscope._base.records import SIGNALS, Signal

_SAMPLERS = [
    prefix + name
    for prefix in ("", "parentbased_")
    for name in ("always_on", "always_off", "traceidratio")
]
_PROBES = (
    *("steps", "phases", "loss", "gpu", "collectives", "p2p", "stack", "usage", "checkpoints"),
    *("replicas", "data", "settings", "gradients", "spikes"),
    *("hotspots", "throughput", "compile", "loaders", "cpus", "iterations"),
    *("device_memory", "census", "input_shapes", "profile", "values"),
)
_OPTIONAL_PARTS = ("frameworks", "logging", *_PROBES)
_SWITCH = {"1": True, "true": True, "on": True, "0": False, "false": False, "off": False}


class Options(NamedTuple):
    """The settings given in code. None leaves a setting to the environment."""

    destinations: tuple[str, ...] | None = None
    service_name: str | None = None
    directory: str | None = None
    endpoint: str | None = None
    protocol: str | None = None
    handle_signals: bool | None = None
    mask_secrets: bool | None = None
    secret_patterns: tuple[re.Pattern[str], ...] = ()
    ships_later: bool = False
    """Start the shipper at the first tick or flush, so that its imports delay no worker."""


class Settings(NamedTuple):
    """The settings in force, after `resolve` has combined the options and the environment."""

    destinations: tuple[str, ...] = ()
    signals: Mapping[str, tuple[Signal, ...]] = {}
    """For each destination that `OTEL_*_EXPORTER` chose, the signals that it gets."""
    directory: str | None = None
    directory_max_bytes: int = 1024 * 2**20
    service_name: str | None = None
    endpoint: str | None = None
    protocol: str | None = None
    export_interval: float = 5.0
    shutdown_timeout: float = 2.0
    delta: bool = False
    explicit_buckets: bool = False
    sampler: str | None = None
    sample_ratio: float = 1.0
    handle_signals: bool = True
    mask_secrets: bool = True
    secret_patterns: tuple[re.Pattern[str], ...] = ()
    ships_later: bool = False

    @property
    def active(self) -> bool:
        return bool(self.destinations or self.directory)


def env_number(variable: str, default: float, minimum: float = 0.0) -> float:
    text = os.environ.get(variable, "").strip()
    if not text:
        return default
    try:
        if minimum <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    warn_once(f"{variable}={text!r} is not a number of at least {minimum:g}; using {default:g}")
    return default


def env_choice(variable: str, choices: Collection[str], default: str) -> str:
    text = os.environ.get(variable, "").strip().lower() or default
    if text in choices:
        return text
    warn_once(f"{variable}={text!r} is not one of {', '.join(choices)}; using {default}")
    return default


def _switch(given: bool | None, variable: str, default: str) -> bool:
    return _SWITCH[env_choice(variable, _SWITCH, default)] if given is None else given


def sdk_disabled() -> bool:
    return os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true"


def hang_timeout() -> float:
    # NCCL gives up on a collective after ten minutes, so no working job pauses longer than that.
    return env_number("RANKSCOPE_HANG_TIMEOUT", 480.0)


def fails_on_hang() -> bool:
    return env_choice("RANKSCOPE_ON_HANG", ("report", "fail"), "report") == "fail"


def traces_nan() -> bool:
    return _switch(None, "RANKSCOPE_TRACE_NAN", "off")


def is_enabled(part: str) -> bool:
    return part not in (_listed("RANKSCOPE_DISABLE", _OPTIONAL_PARTS, "part") or ())


def webhook_url() -> str | None:
    url = os.environ.get("RANKSCOPE_WEBHOOK_URL", "").strip()
    if url and not url.startswith(("http://", "https://")):
        warn_once("ignoring RANKSCOPE_WEBHOOK_URL, which does not start with http:// or https://")
        return None
    return url or None


def endpoint_in_environment() -> bool:
    scopes = ("", *(f"{signal.upper()}_" for signal in SIGNALS))
    return any(os.environ.get(f"OTEL_EXPORTER_OTLP_{scope}ENDPOINT") for scope in scopes)


def unknown_name(name: object, known: Collection[str], what: str = "destination") -> str:
    return f"unknown {what} {name!r}; choose from {', '.join(sorted(known))}"


def _listed(
    variable: str, known: Collection[str], what: str = "destination"
) -> tuple[str, ...] | None:
    """Return the known names in a comma-separated variable, or None if it is not set."""
    listed = [name.strip() for name in os.environ.get(variable, "").split(",") if name.strip()]
    found = []
    for name in listed:
        if variable.startswith("OTEL_") and name.lower() in ("none", "otlp", "console"):
            name = "null" if name.lower() == "none" else name.lower()
        if name in known:
            found.append(name)
        else:
            warn_once(f"{variable}: {unknown_name(name, known, what)}")
    return tuple(found) if listed else None


def _destinations(
    options: Options, known: Collection[str]
) -> tuple[tuple[str, ...], dict[str, tuple[Signal, ...]]]:
    chosen = options.destinations
    if chosen is None:
        chosen = _listed("RANKSCOPE_DESTINATION", known)
    signals: dict[str, tuple[Signal, ...]] = {}
    if chosen is None:
        default = ("otlp",) if options.endpoint or endpoint_in_environment() else ()
        for signal in SIGNALS:
            for name in _listed(f"OTEL_{signal.upper()}_EXPORTER", known) or default:
                signals[name] = (*signals.get(name, ()), signal)
        chosen = tuple(signals)
    return tuple(name for name in dict.fromkeys(chosen) if name != "null"), signals


def secret_patterns(options: Options) -> tuple[re.Pattern[str], ...]:
    text = os.environ.get("RANKSCOPE_SECRET_PATTERN")
    try:
        return (*options.secret_patterns, re.compile(text)) if text else options.secret_patterns
    except re.error as error:
        warn_once(f"ignoring RANKSCOPE_SECRET_PATTERN, which is no regular expression: {error}")
        return options.secret_patterns


def resolve(options: Options, known_destinations: Collection[str]) -> Settings:
    if sdk_disabled():
        return Settings()
    directory = options.directory or os.environ.get("RANKSCOPE_DIR")
    temporality = env_choice(
        "OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE",
        ("cumulative", "delta", "lowmemory"),
        "cumulative",
    )
    aggregation = env_choice(
        "OTEL_EXPORTER_OTLP_METRICS_DEFAULT_HISTOGRAM_AGGREGATION",
        ("base2_exponential_bucket_histogram", "explicit_bucket_histogram"),
        "base2_exponential_bucket_histogram",
    )
    destinations, signals = _destinations(options, known_destinations)
    sampler = None
    if os.environ.get("OTEL_TRACES_SAMPLER", "").strip():
        sampler = env_choice("OTEL_TRACES_SAMPLER", _SAMPLERS, "parentbased_always_on")
    by_ratio = sampler and sampler.endswith("ratio")
    return Settings(
        destinations=destinations,
        signals=signals,
        sampler=sampler,
        sample_ratio=min(env_number("OTEL_TRACES_SAMPLER_ARG", 1.0), 1.0) if by_ratio else 1.0,
        directory=os.path.abspath(os.path.expanduser(directory)) if directory else None,
        directory_max_bytes=int(env_number("RANKSCOPE_DIR_MAX_MB", 1024, minimum=1) * 2**20),
        service_name=options.service_name,
        endpoint=options.endpoint,
        protocol=options.protocol,
        export_interval=env_number("OTEL_METRIC_EXPORT_INTERVAL", 5000, minimum=10) / 1000,
        shutdown_timeout=env_number("RANKSCOPE_SHUTDOWN_TIMEOUT", 2.0),
        delta=temporality != "cumulative",
        explicit_buckets=aggregation == "explicit_bucket_histogram",
        handle_signals=_switch(options.handle_signals, "RANKSCOPE_HANDLE_SIGNALS", "on"),
        mask_secrets=_switch(options.mask_secrets, "RANKSCOPE_MASK_SECRETS", "on"),
        secret_patterns=secret_patterns(options),
        ships_later=options.ships_later,
    )

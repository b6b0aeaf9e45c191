"""Settings, from `configure` and the environment. Mistakes in code raise; the others warn."""

import math
import os
import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

from rankscope._base.errors import warn_once
from rankscope._base.records import SIGNALS, Signal

PROTOCOLS = ("http/protobuf", "grpc")
# What grpcio resolves besides HOST:PORT.
_GRPC_SCHEMES = ("dns:", "unix:", "unix-abstract:", "ipv4:", "ipv6:")
_SAMPLERS = [
    prefix + name
    for prefix in ("", "parentbased_")
    for name in ("always_on", "always_off", "traceidratio")
]
_PROBES = ("steps", "phases", "loss", "gpu", "collectives", "p2p", "stack", "usage")
_OPTIONAL_PARTS = ("frameworks", "logging", *_PROBES)
_SWITCH = {"1": True, "true": True, "on": True, "0": False, "false": False, "off": False}


class Options(NamedTuple):
    """What was given in code. None leaves a setting to the environment."""

    destinations: tuple[str, ...] | None = None
    service_name: str | None = None
    directory: str | None = None
    endpoint: str | None = None
    protocol: str | None = None
    handle_signals: bool | None = None
    mask_secrets: bool | None = None
    secret_patterns: tuple[re.Pattern[str], ...] = ()
    ships_later: bool = False
    """Load the network's libraries a second from now, or at a flush: workers wait to be started."""


class Target(NamedTuple):
    """Where and how one signal is sent."""

    signal: Signal
    protocol: str
    endpoint: str
    headers: Mapping[str, str]
    timeout: float
    compression: str
    insecure: bool
    certificate: str | None
    client_certificate: str | None
    client_key: str | None


class Settings(NamedTuple):
    destinations: tuple[str, ...] = ()
    signals: Mapping[str, tuple[Signal, ...]] = {}
    """Of the destinations that `OTEL_*_EXPORTER` chose, the signals that each gets."""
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


def _env_choice(variable: str, choices: Collection[str], default: str) -> str:
    text = os.environ.get(variable, "").strip().lower() or default
    if text in choices:
        return text
    warn_once(f"{variable}={text!r} is not one of {', '.join(choices)}; using {default}")
    return default


def _switch(given: bool | None, variable: str, default: str) -> bool:
    return _SWITCH[_env_choice(variable, _SWITCH, default)] if given is None else given


def sdk_disabled() -> bool:
    return os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true"


def hang_timeout() -> float:
    # NCCL gives up on a collective after ten minutes, so no working job pauses longer than that.
    return env_number("RANKSCOPE_HANG_TIMEOUT", 480.0)


def fails_on_hang() -> bool:
    return _env_choice("RANKSCOPE_ON_HANG", ("report", "fail"), "report") == "fail"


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
    """The known names in a variable. None if it is not set."""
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


def _secret_patterns(options: Options) -> tuple[re.Pattern[str], ...]:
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
    temporality = _env_choice(
        "OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE",
        ("cumulative", "delta", "lowmemory"),
        "cumulative",
    )
    aggregation = _env_choice(
        "OTEL_EXPORTER_OTLP_METRICS_DEFAULT_HISTOGRAM_AGGREGATION",
        ("base2_exponential_bucket_histogram", "explicit_bucket_histogram"),
        "base2_exponential_bucket_histogram",
    )
    destinations, signals = _destinations(options, known_destinations)
    sampler = None
    if os.environ.get("OTEL_TRACES_SAMPLER", "").strip():
        sampler = _env_choice("OTEL_TRACES_SAMPLER", _SAMPLERS, "parentbased_always_on")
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
        secret_patterns=_secret_patterns(options),
        ships_later=options.ships_later,
    )


def check_endpoint(endpoint: str, protocol: str) -> None:
    from urllib.parse import urlsplit

    from rankscope._base.masking.masker import Masker

    if protocol == "grpc" and endpoint.startswith(_GRPC_SCHEMES):
        return
    bare = "://" not in endpoint
    try:
        url = urlsplit(f"//{endpoint}" if bare else endpoint)
        if bare and protocol != "grpc":
            raise ValueError("it has no scheme")
        if not bare and url.scheme not in ("http", "https"):
            raise ValueError(f"its scheme is {url.scheme!r}")
        if not url.hostname or url.port == 0 or any(c.isspace() for c in endpoint):
            raise ValueError("it has no valid host and port")
    except ValueError as error:
        shown = endpoint.rpartition("@")[2] if bare else Masker().mask(endpoint)
        raise ValueError(
            f"malformed OTLP endpoint {shown!r}: {error}; "
            "expected http://HOST:PORT or https://HOST:PORT"
        ) from None


def otlp_target(signal: Signal, endpoint: str | None, protocol: str | None) -> Target | None:
    """Read the exporter variables as the stock exporters do. None if the signal is turned off."""
    from opentelemetry.util.re import parse_env_headers

    if os.environ.get(f"OTEL_{signal.upper()}_EXPORTER", "").strip().lower() == "none":
        return None

    def variable(name: str) -> str:
        specific = f"OTEL_EXPORTER_OTLP_{signal.upper()}_{name}"
        return specific if os.environ.get(specific) else f"OTEL_EXPORTER_OTLP_{name}"

    def value(name: str) -> str | None:
        return os.environ.get(variable(name), "").strip() or None

    protocol = protocol or _env_choice(variable("PROTOCOL"), PROTOCOLS, "http/protobuf")
    is_complete = not endpoint and signal.upper() in variable("ENDPOINT")
    port = 4317 if protocol == "grpc" else 4318
    endpoint = endpoint or value("ENDPOINT") or f"http://localhost:{port}"
    check_endpoint(endpoint, protocol)
    is_local = endpoint.startswith("unix") and not value("CERTIFICATE")
    insecure = endpoint.startswith("http://") or (protocol == "grpc" and is_local)
    if protocol == "grpc":
        if (stated := value("INSECURE")) and not endpoint.startswith("https://"):
            insecure = stated.lower() == "true"
    elif not is_complete:
        endpoint = f"{endpoint.removesuffix('/')}/v1/{signal}"
    return Target(
        signal=signal,
        protocol=protocol,
        endpoint=endpoint,
        headers=parse_env_headers(value("HEADERS") or "", liberal=True),
        # In seconds, like Python's stock exporters and unlike the specification.
        timeout=env_number(variable("TIMEOUT"), 10.0, minimum=0.001),
        compression=_env_choice(variable("COMPRESSION"), ("none", "gzip", "deflate"), "none"),
        insecure=insecure,
        certificate=value("CERTIFICATE"),
        client_certificate=value("CLIENT_CERTIFICATE"),
        client_key=value("CLIENT_KEY"),
    )


def otlp_targets(settings: Settings) -> dict[Signal, Target]:
    """The signals that can be sent. A malformed endpoint gives a warning and no target."""
    targets: dict[Signal, Target] = {}
    for signal in settings.signals.get("otlp", SIGNALS):
        try:
            if target := otlp_target(signal, settings.endpoint, settings.protocol):
                targets[signal] = target
        except ValueError as error:
            warn_once(f"{error}. Nothing is sent there.")
    return targets


def collector_id(settings: Settings) -> str:
    """Equal in two processes that send to the same place in the same way. Empty for nowhere."""
    import hashlib

    targets = otlp_targets(settings) if "otlp" in settings.destinations else {}
    return hashlib.sha256(repr(targets).encode()).hexdigest()[:8] if targets else ""

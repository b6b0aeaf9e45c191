"""Reading the `OTEL_EXPORTER_OTLP_*` variables, which say where and how each signal is sent."""

import os
from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import urlsplit

from rankscope._base.errors import warn_once
from rankscope._base.masking.masker import Masker
from rankscope._base.records import SIGNALS, Signal
from rankscope._base.settings import Settings, env_choice, env_number

PROTOCOLS = ("http/protobuf", "grpc")
# grpcio accepts these address schemes as well as HOST:PORT.
_GRPC_SCHEMES = ("dns:", "unix:", "unix-abstract:", "ipv4:", "ipv6:")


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


def check_endpoint(endpoint: str, protocol: str) -> None:
    """Raise `ValueError` if the endpoint is malformed. The message hides any password."""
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
    """Read the variables as the SDK's exporters do. Return None if the signal is turned off."""
    from opentelemetry.util.re import parse_env_headers

    if os.environ.get(f"OTEL_{signal.upper()}_EXPORTER", "").strip().lower() == "none":
        return None

    def variable(name: str) -> str:
        specific = f"OTEL_EXPORTER_OTLP_{signal.upper()}_{name}"
        return specific if os.environ.get(specific) else f"OTEL_EXPORTER_OTLP_{name}"

    def value(name: str) -> str | None:
        return os.environ.get(variable(name), "").strip() or None

    protocol = protocol or env_choice(variable("PROTOCOL"), PROTOCOLS, "http/protobuf")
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
        # The timeout is in seconds, as in Python's SDK. The specification says milliseconds.
        timeout=env_number(variable("TIMEOUT"), 10.0, minimum=0.001),
        compression=env_choice(variable("COMPRESSION"), ("none", "gzip", "deflate"), "none"),
        insecure=insecure,
        certificate=value("CERTIFICATE"),
        client_certificate=value("CLIENT_CERTIFICATE"),
        client_key=value("CLIENT_KEY"),
    )


def otlp_targets(settings: Settings) -> dict[Signal, Target]:
    """Return the target of each signal. A malformed endpoint gives a warning and no target."""
    targets: dict[Signal, Target] = {}
    for signal in settings.signals.get("otlp", SIGNALS):
        try:
            if target := otlp_target(signal, settings.endpoint, settings.protocol):
                targets[signal] = target
        except ValueError as error:
            warn_once(f"{error}. Nothing is sent there.")
    return targets


def collector_id(settings: Settings) -> str:
    """Return a hash of the OTLP targets, to compare between processes. Empty if there are none."""
    import hashlib

    targets = otlp_targets(settings) if "otlp" in settings.destinations else {}
    return hashlib.sha256(repr(targets).encode()).hexdigest()[:8] if targets else ""

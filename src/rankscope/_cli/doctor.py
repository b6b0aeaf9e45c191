"""`rankscope doctor`: the effective settings, and the usual reasons why nothing arrives."""

import logging
import os
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from urllib.parse import urlsplit

from rankscope import __version__
from rankscope._base import settings as config
from rankscope._base.masking import secrets
from rankscope._base.masking.masker import Masker
from rankscope._base.records import SIGNALS, Signal
from rankscope._base.settings import Options, Settings
from rankscope._base.text import printable
from rankscope._export.destinations import KNOWN
from rankscope._export.otlp.messages import SCHEMAS
from rankscope._export.otlp.sender import connect
from rankscope._export.otlp.targets import Target, otlp_target
from rankscope._export.otlp.transport import Outcome, Reply

_MAX_WAIT_S = 5.0
_PREFIX = "OTEL_EXPORTER_OTLP_"
_CREDENTIALS = f"the credentials are missing or wrong: check {_PREFIX}HEADERS"
_NOT_SERVED = "the server does not take this signal at this address"
_CLIENT = f"the server wants a client certificate: set {_PREFIX}CLIENT_CERTIFICATE and _CLIENT_KEY"
# The hint for each phrase that an HTTP or gRPC library's error may contain. The first match wins.
_HINTS = {
    "certificate_required": _CLIENT,
    "certificate": f"the server's certificate is not trusted: point {_PREFIX}CERTIFICATE at the "
    "authority that signed it, and check the host name and expiry",
    "http 401": _CREDENTIALS,
    "http 403": _CREDENTIALS,
    "unauthenticated": _CREDENTIALS,
    "permission_denied": _CREDENTIALS,
    "http 404": f"{_NOT_SERVED}: {_PREFIX}ENDPOINT takes no /v1/... path, a signal's own needs one",
    "unimplemented": _NOT_SERVED,
    "refused": "nothing listens there: is the collector running, and open to this host?",
    "name or service": "the host name does not resolve",
    "name resolution": "the host name does not resolve",
    "timed out": "no answer: is a firewall in the way?",
    "deadline_exceeded": "no answer: is a firewall in the way?",
}


def _try(target: Target) -> Reply:
    schema = SCHEMAS[target.signal]
    request = schema.request()
    getattr(request, schema.resources).add()  # No data, so a backend stores nothing.
    transport = connect(target._replace(timeout=min(target.timeout, _MAX_WAIT_S)))
    try:
        return transport.send(request.SerializeToString())
    finally:
        transport.close()


def _alternatives(target: Target) -> Iterator[tuple[Target, str]]:
    """Yield the same address with the other protocol, and without TLS, each with its hint."""
    address = urlsplit(target.endpoint).netloc if "://" in target.endpoint else target.endpoint
    scheme = "http" if target.insecure else "https"
    if target.protocol == "grpc":
        other = target._replace(
            protocol="http/protobuf", endpoint=f"{scheme}://{address}/v1/{target.signal}"
        )
        yield other, f"this is an HTTP port: use the gRPC one (4317), or unset {_PREFIX}PROTOCOL"
    else:
        other = target._replace(protocol="grpc", endpoint=f"{scheme}://{address}")
        yield other, f"this is a gRPC port: use the HTTP one (4318), or set {_PREFIX}PROTOCOL=grpc"
    if not target.insecure:
        plain = "http://" + target.endpoint.removeprefix("https://")
        # Credentials that were meant for TLS are not sent in the clear.
        other = target._replace(
            insecure=True, endpoint=plain.replace(address, address.split("@")[-1])
        )
        hint = "the server does not use TLS: give the endpoint the scheme http://"
        yield other._replace(headers={}), hint


def _diagnose(signal: Signal) -> tuple[bool, str]:
    try:
        target = otlp_target(signal, None, None)
    except ValueError as error:
        return False, str(error)
    if target is None:
        return True, f"turned off by OTEL_{signal.upper()}_EXPORTER"
    headers = f", headers {', '.join(target.headers)}" if target.headers else ""
    where = f"{target.endpoint} ({target.protocol}{headers})"
    for file in (target.certificate, target.client_certificate, target.client_key):
        if file and not os.access(file, os.R_OK):
            return False, f"{where}: cannot read the certificate or key file {file}"
    reply = _try(target)
    if reply.outcome is Outcome.ACCEPTED:
        return True, where
    said = reply.detail.lower()
    hint = next((hint for phrase, hint in _HINTS.items() if phrase in said), None)
    if hint is None:
        works = (h for other, h in _alternatives(target) if _try(other).outcome is Outcome.ACCEPTED)
        hint = next(works, "the request failed")
    return False, f"{where}: {hint} [{reply.detail}]"


def _check_directory(directory: str) -> tuple[bool, str]:
    existing = directory
    while not os.path.lexists(existing):
        existing = os.path.dirname(existing)
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        return False, f"{directory} is not writable: {error.strerror}"
    return True, directory


def _overview(settings: Settings) -> dict[str, str]:
    try:
        torch = metadata.version("torch")
    except metadata.PackageNotFoundError:
        torch = "not installed, and needed only by `rankscope run`"
    disabled = "none: OTEL_SDK_DISABLED is true" if config.sdk_disabled() else "null"
    cap = f"{settings.directory_max_bytes // 2**20} MiB"
    return {
        "rankscope": __version__,
        "torch": torch,
        "destinations": ", ".join(settings.destinations) or disabled,
        "journal": f"at most {cap}" if settings.directory else "off, except under `rankscope run`",
        "metrics": f"{'delta' if settings.delta else 'cumulative'}, "
        f"every {settings.export_interval:g} s",
        "exit waits": f"{settings.shutdown_timeout:g} s without progress",
        "hang timeout": f"{config.hang_timeout():g} s",
        "on a hang": "ends the attempt" if config.fails_on_hang() else "reports it",
        "webhook": "set" if config.webhook_url() else "none",
        "SIGTERM": "flushes" if settings.handle_signals else "left alone",
        "secrets": "masked" if settings.mask_secrets else "not masked",
    }


class _Complaints(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.append(record.getMessage().removeprefix("rankscope: "))


def main(arguments: Namespace) -> int:
    complaints = _Complaints()
    logging.getLogger("rankscope").addHandler(complaints)
    settings = config.resolve(Options(), KNOWN)
    for label, value in _overview(settings).items():
        print(f"{label:<14}{printable(value)}")
    checks: list[tuple[str, tuple[bool, str]]] = []
    if settings.directory:
        checks.append(("directory", _check_directory(settings.directory)))
    if "otlp" in settings.destinations or config.endpoint_in_environment():
        with ThreadPoolExecutor() as pool:
            checks += zip(SIGNALS, pool.map(_diagnose, SIGNALS), strict=True)
    else:
        print(f"\nNo endpoint is set ({_PREFIX}ENDPOINT), so nothing is sent.")
    checks += [("setting", (False, message)) for message in complaints.messages]
    secrets.learn_from_process()
    mask = Masker().mask
    for position, (label, (passed, text)) in enumerate(checks):
        gap = "" if position else "\n"
        print(f"{gap}{'ok' if passed else 'FAIL':<5}{label:<10}{printable(mask(text))}")
    return 0 if all(passed for _, (passed, _) in checks) else 1

"""Sending OTLP over HTTP. It uses `requests`, so proxies and CA bundles work as in the SDK."""

import encodings.idna  # noqa: F401 - Sockets import it lazily, which is unsafe during a fork.
import gzip
import logging
import math
import time
import zlib
from email.utils import mktime_tz, parsedate_tz

import requests
from google.protobuf.message import DecodeError
from google.rpc.status_pb2 import Status

from rankscope._base.errors import describe, on_own_thread
from rankscope._export.otlp.targets import Target
from rankscope._export.otlp.transport import (
    USER_AGENT,
    Outcome,
    Reply,
    accepted,
)

_PROTOBUF = "application/x-protobuf"

# With logging at DEBUG, each export would otherwise log one more line to export.
logging.getLogger("urllib3.connectionpool").addFilter(lambda record: not on_own_thread())


def _outcome(status: int) -> Outcome:
    if status in (408, 429, 502, 503, 504):
        return Outcome.LATER
    if status in (401, 403, 404, 405, 407, 415):
        return Outcome.LOCKED_OUT
    return Outcome.TOO_LARGE if status == 413 else Outcome.REFUSED


def _compress(payload: bytes, compression: str) -> bytes:
    if compression == "gzip":
        return gzip.compress(payload, compresslevel=1, mtime=0)
    return zlib.compress(payload, 1) if compression == "deflate" else payload


def _retry_after(header: str) -> float | None:
    try:
        wait = float(header)
    except ValueError:
        date = parsedate_tz(header)
        wait = mktime_tz(date) - time.time() if date else math.nan
    return max(wait, 0.0) if math.isfinite(wait) else None


def _root_cause(error: BaseException) -> BaseException:
    while inner := error.__cause__ or error.__context__:
        error = inner
    return error


def _error_detail(response: requests.Response) -> str:
    text = response.text
    if response.headers.get("content-type", "").startswith(_PROTOBUF):
        try:
            text = Status.FromString(response.content).message
        except DecodeError:
            text = ""
    return f"HTTP {response.status_code} {response.reason} {text[:200]}".strip()


class HttpTransport:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._session = requests.Session()
        self._session.headers.update(
            {"content-type": _PROTOBUF, "user-agent": USER_AGENT, **target.headers}
        )
        # Read the proxy and CA variables once, and not on every request.
        found = self._session.merge_environment_settings(
            target.endpoint, {}, None, target.certificate or True, None
        )
        self._session.proxies, self._session.verify = dict(found["proxies"]), found["verify"]
        self._session.trust_env = False
        if target.compression != "none":
            self._session.headers["content-encoding"] = target.compression

    def send(self, payload: bytes) -> Reply:
        target = self._target
        client, key = target.client_certificate, target.client_key
        try:
            response = self._session.post(
                target.endpoint,
                _compress(payload, target.compression),
                timeout=target.timeout,
                cert=(client, key) if client and key else client,
            )
        except (OSError, ValueError) as error:
            cause = _root_cause(error)
            transient = isinstance(error, requests.RequestException) and not (
                isinstance(error, ValueError) or "CERTIFICATE" in str(cause)
            )
            return Reply(Outcome.LATER if transient else Outcome.LOCKED_OUT, describe(cause))
        return self._read(response)

    def _read(self, response: requests.Response) -> Reply:
        status = response.status_code
        if response.request.method != "POST" or 300 <= status < 400:
            return Reply(Outcome.LOCKED_OUT, "redirected, as to a login page")
        if status >= 400:
            wait = _retry_after(response.headers.get("retry-after", ""))
            return Reply(_outcome(status), _error_detail(response), wait)
        if response.content.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<"):
            return Reply(Outcome.LOCKED_OUT, "it answered with a web page, as no collector does")
        return accepted(self._target.signal, response.content)

    def close(self) -> None:
        self._session.close()

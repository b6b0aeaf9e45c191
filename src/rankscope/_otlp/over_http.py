"""OTLP/HTTP, on `requests` like the stock exporter, so that proxies and CA bundles act alike."""

# `requests` imports these two on first use, which a fork must not catch half done.
import encodings.idna  # noqa: F401
import gzip
import logging
import math
import netrc  # noqa: F401
import time
import zlib
from email.utils import mktime_tz, parsedate_tz

import requests
from google.protobuf.message import DecodeError
from google.rpc.status_pb2 import Status

from rankscope import __version__
from rankscope._core.faults import describe, on_own_thread
from rankscope._core.settings import Target
from rankscope._otlp.messages import SHAPES
from rankscope._otlp.reply import Outcome, Reply, accepted

_PROTOBUF = "application/x-protobuf"
_OUTCOMES = {
    **dict.fromkeys((408, 429, 502, 503, 504), Outcome.LATER),
    **dict.fromkeys((401, 403, 404, 405, 407, 415), Outcome.LOCKED_OUT),
    413: Outcome.TOO_LARGE,
}

# A root handler at DEBUG would otherwise turn each export into one more line to export.
logging.getLogger("urllib3.connectionpool").addFilter(lambda record: not on_own_thread())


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


def _complaint(response: requests.Response) -> str:
    said = response.text
    if response.headers.get("content-type", "").startswith(_PROTOBUF):
        try:
            said = Status.FromString(response.content).message
        except DecodeError:
            said = ""
    return f"HTTP {response.status_code} {response.reason} {said[:200]}".strip()


class HttpTransport:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._session = requests.Session()
        self._session.headers.update(
            {"content-type": _PROTOBUF, "user-agent": f"rankscope/{__version__}", **target.headers}
        )
        if target.compression != "none":
            self._session.headers["content-encoding"] = target.compression

    def send(self, payload: bytes) -> Reply:
        target = self._target
        if target.compression == "gzip":
            payload = gzip.compress(payload, compresslevel=1, mtime=0)
        elif target.compression == "deflate":
            payload = zlib.compress(payload, 1)
        client, key = target.client_certificate, target.client_key
        try:
            response = self._session.post(
                target.endpoint,
                payload,
                timeout=target.timeout,
                verify=target.certificate or True,
                cert=(client, key) if client and key else client,
            )
        except (OSError, ValueError) as error:
            cause = _root_cause(error)
            passing = isinstance(error, requests.RequestException) and not (
                isinstance(error, ValueError) or "CERTIFICATE" in str(cause)
            )
            return Reply(Outcome.LATER if passing else Outcome.LOCKED_OUT, describe(cause))
        return self._read(response)

    def _read(self, response: requests.Response) -> Reply:
        status = response.status_code
        if response.request.method != "POST" or 300 <= status < 400:
            return Reply(Outcome.LOCKED_OUT, "redirected, as to a login page")
        if status >= 400:
            wait = _retry_after(response.headers.get("retry-after", ""))
            return Reply(_OUTCOMES.get(status, Outcome.REFUSED), _complaint(response), wait)
        signal = self._target.signal
        try:
            return accepted(signal, SHAPES[signal].response.FromString(response.content))
        except DecodeError:
            return Reply(Outcome.ACCEPTED)

    def close(self) -> None:
        self._session.close()

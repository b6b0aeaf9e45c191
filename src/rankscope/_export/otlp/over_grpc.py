"""Sending OTLP over gRPC, through the helper process in `grpc_process.py`."""

import os
import socket
from multiprocessing.connection import Connection
from typing import Any
from urllib.parse import urlsplit

from google.protobuf.message import DecodeError
from google.rpc.error_details_pb2 import RetryInfo
from google.rpc.status_pb2 import Status

from rankscope._base.errors import describe
from rankscope._base.system import forks
from rankscope._base.system.descriptors import move_aside
from rankscope._base.system.helpers import start_helper
from rankscope._export.otlp.messages import SCHEMAS
from rankscope._export.otlp.targets import Target
from rankscope._export.otlp.transport import USER_AGENT, Outcome, Reply, accepted

_TRANSIENT = {
    "CANCELLED",
    "DEADLINE_EXCEEDED",
    "ABORTED",
    "OUT_OF_RANGE",
    "UNAVAILABLE",
    "DATA_LOSS",
}
_LOCKED_OUT = {"UNAUTHENTICATED", "PERMISSION_DENIED", "UNIMPLEMENTED", "MISCONFIGURED"}
_SCRIPT = os.path.join(os.path.dirname(__file__), "grpc_process.py")
_START_S = 30.0

_control: socket.socket | None = None


def _control_socket() -> socket.socket:
    """Return the socket to the helper process, and start the helper if need be.

    The helper ends once this process and all of its forks have closed the socket.
    """
    global _control
    with forks.importing:  # The lock keeps out a second thread, and a fork.
        if _control is None:
            ours, theirs = socket.socketpair()
            with ours, theirs:
                start_helper([_SCRIPT, str(theirs.fileno())], [theirs.fileno()]).wait()
                _control = socket.socket(fileno=move_aside(ours.detach()))
    return _control


def _retry_delay(trailers: dict[str, Any]) -> float | None:
    try:
        info = RetryInfo.FromString(trailers.get("google.rpc.retryinfo-bin", b""))
        for detail in Status.FromString(trailers.get("grpc-status-details-bin", b"")).details:
            detail.Unpack(info)
    except DecodeError:
        return None
    return float(info.retry_delay.ToNanoseconds()) / 1e9 if info.HasField("retry_delay") else None


def _read_failure(code: str, details: str, trailers: dict[str, Any]) -> Reply:
    delay = _retry_delay(trailers)
    oversized = "larger than max" in details or "too large" in details
    # grpcio uses these words when the server does not speak gRPC, as a proxy's error page does not.
    foreign = "http2 header with status" in details or "Stream removed" in details
    if oversized and code in ("RESOURCE_EXHAUSTED", "OUT_OF_RANGE"):
        outcome = Outcome.TOO_LARGE
    elif code in _LOCKED_OUT or "CERTIFICATE" in details:
        outcome = Outcome.LOCKED_OUT
    elif code in _TRANSIENT or foreign or (code == "RESOURCE_EXHAUSTED" and delay is not None):
        outcome = Outcome.LATER
    else:
        outcome = Outcome.REFUSED
    return Reply(outcome, f"gRPC {code} {details[:300]}".strip(), delay)


class GrpcTransport:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._connection: Connection | None = None
        is_url = target.endpoint.startswith(("http://", "https://"))
        host = urlsplit(target.endpoint).netloc.rpartition("@")[2] if is_url else ""
        self._options = {
            "address": host or target.endpoint,
            "method": f"/{SCHEMAS[target.signal].service}/Export",
            "insecure": target.insecure,
            "files": (target.certificate, target.client_key, target.client_certificate),
            "compression": target.compression,
            "headers": tuple(target.headers.items()),
            "timeout": target.timeout,
            "user_agent": USER_AGENT,
        }
        try:
            _control_socket()  # Start the helper now, so that the job's forks share it.
        except OSError:
            pass  # `send` tries again, and reports the error.

    def _connect(self) -> Connection:
        global _control
        ours, theirs = socket.socketpair()
        with ours, theirs:
            try:
                socket.send_fds(_control_socket(), [b"+"], [theirs.fileno()])
            except OSError:  # The helper was killed. The next try starts a new one.
                _control = None
                raise
            connection = Connection(move_aside(ours.detach()))
        connection.send(self._options)
        return connection

    def send(self, payload: bytes) -> Reply:
        try:
            connection = self._connection = self._connection or self._connect()
            connection.send_bytes(payload)
            if not connection.poll(self._target.timeout + _START_S):
                raise TimeoutError("timed out")
            code, details, trailers, body = connection.recv()
        except (OSError, EOFError) as error:
            self.close()
            return Reply(Outcome.LATER, f"the gRPC process did not answer ({describe(error)})")
        if code == "OK":
            return accepted(self._target.signal, body)
        return _read_failure(code, details, trailers)

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.close()

"""OTLP/gRPC: one unary call at a time, on the `h2` library.

Not on `grpcio`, whose C threads abort a child that was forked during an export. A training
process forks its data loaders all the time.
"""

import base64
import logging
import os
import socket
import ssl
import struct
import time
from urllib.parse import unquote, urlsplit

import certifi
from google.protobuf.message import DecodeError
from google.rpc import code_pb2
from google.rpc.error_details_pb2 import RetryInfo
from google.rpc.status_pb2 import Status
from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.exceptions import H2Error

from rankscope._base.errors import describe, on_own_thread
from rankscope._base.settings import Target
from rankscope._export.otlp.messages import SCHEMAS
from rankscope._export.otlp.transport import (
    USER_AGENT,
    Outcome,
    Reply,
    accepted,
    compress,
    http_outcome,
)

_PASSING = {"CANCELLED", "DEADLINE_EXCEEDED", "ABORTED", "OUT_OF_RANGE", "UNAVAILABLE", "DATA_LOSS"}
_LOCKED_OUT = {"UNAUTHENTICATED", "PERMISSION_DENIED", "UNIMPLEMENTED"}
_CODE_NAMES = {str(number): name for name, number in code_pb2.Code.items()}
_MESSAGE_PREFIX = struct.Struct(">?I")  # Whether it is compressed, and its length.

# At DEBUG these log every header, credentials included.
for _name in ("hpack.hpack", "hpack.table"):
    logging.getLogger(_name).addFilter(lambda record: not on_own_thread())


def _retry_delay(headers: dict[str, str]) -> float | None:
    def binary(name: str) -> bytes:
        return base64.b64decode(headers.get(name, "") + "==")

    try:
        info = RetryInfo.FromString(binary("google.rpc.retryinfo-bin"))
        for detail in Status.FromString(binary("grpc-status-details-bin")).details:
            detail.Unpack(info)
    except (DecodeError, ValueError):
        return None
    return float(info.retry_delay.ToNanoseconds()) / 1e9 if info.HasField("retry_delay") else None


def _read_failure(headers: dict[str, str]) -> Reply:
    if "grpc-status" not in headers:  # A proxy has answered.
        status = int(headers.get(":status", 502))
        return Reply(http_outcome(status if status >= 400 else 404), f"HTTP {status}, and no gRPC")
    code = _CODE_NAMES.get(headers["grpc-status"], "UNKNOWN")
    said, delay = unquote(headers.get("grpc-message", "")), _retry_delay(headers)
    oversized = "larger than max" in said or "too large" in said
    if oversized and code in ("RESOURCE_EXHAUSTED", "OUT_OF_RANGE"):
        outcome = Outcome.TOO_LARGE
    elif code in _PASSING or (code == "RESOURCE_EXHAUSTED" and delay is not None):
        outcome = Outcome.LATER
    else:
        outcome = Outcome.LOCKED_OUT if code in _LOCKED_OUT else Outcome.REFUSED
    return Reply(outcome, f"gRPC {code} {said[:300]}".strip(), delay)


class GrpcTransport:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._url = urlsplit(
            target.endpoint if "://" in target.endpoint else f"//{target.endpoint}"
        )
        self._link: tuple[socket.socket, H2Connection] | None = None
        self._headers = {
            ":method": "POST",
            ":scheme": "http" if target.insecure else "https",
            ":authority": self._url.netloc.rpartition("@")[2],
            ":path": f"/{SCHEMAS[target.signal].service}/Export",
            "te": "trailers",
            "content-type": "application/grpc",
            "user-agent": USER_AGENT,
            **({} if target.compression == "none" else {"grpc-encoding": target.compression}),
            **target.headers,
        }

    def send(self, payload: bytes) -> Reply:
        target, reused = self._target, self._link is not None
        message = compress(payload, target.compression)
        body = _MESSAGE_PREFIX.pack(target.compression != "none", len(message)) + message
        try:
            headers, answer = self._call(memoryview(body), time.monotonic() + target.timeout)
        except (OSError, H2Error, ValueError) as error:
            self.close()
            if reused and not isinstance(error, TimeoutError):  # It was closed while idle.
                return self.send(payload)
            mendable = isinstance(error, FileNotFoundError) or "CERTIFICATE" in str(error)
            return Reply(Outcome.LOCKED_OUT if mendable else Outcome.LATER, describe(error))
        if headers.get("grpc-status") != "0":
            self.close()  # The server may have stopped reading in the middle of the request.
            return _read_failure(headers)
        return accepted(target.signal, answer[_MESSAGE_PREFIX.size :])

    def _connect(self) -> tuple[socket.socket, H2Connection]:
        target, host = self._target, self._url.hostname
        context = None
        if not target.insecure:
            roots = target.certificate or os.environ.get("GRPC_DEFAULT_SSL_ROOTS_FILE_PATH")
            context = ssl.create_default_context(cafile=roots or certifi.where())
            context.set_alpn_protocols(["h2"])
            if target.client_certificate:
                context.load_cert_chain(target.client_certificate, target.client_key)
        line = socket.create_connection((host, self._url.port or 443), target.timeout)
        line.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if context:
            line = context.wrap_socket(line, server_hostname=host)
        connection = H2Connection(H2Configuration(header_encoding=None))
        connection.initiate_connection()
        return line, connection

    def _call(self, body: memoryview, deadline: float) -> tuple[dict[str, str], bytes]:
        """The response's headers and trailers together, and its body."""
        line, connection = self._link = self._link or self._connect()
        stream = connection.get_next_available_stream_id()
        connection.send_headers(stream, list(self._headers.items()))
        headers: dict[str, str] = {}
        answer = b""
        while True:
            while body and (window := connection.local_flow_control_window(stream)) > 0:
                size = min(window, connection.max_outbound_frame_size)
                connection.send_data(stream, bytes(body[:size]), end_stream=len(body) <= size)
                body = body[size:]
            if (remaining := deadline - time.monotonic()) <= 0:
                raise TimeoutError("timed out")
            line.settimeout(remaining)
            line.sendall(connection.data_to_send())
            if not (received := line.recv(2**16)):
                raise ConnectionResetError("the server closed the connection")
            for event in connection.receive_data(received):
                if isinstance(event, events.ResponseReceived | events.TrailersReceived):
                    headers |= {k.decode(): v.decode("latin-1") for k, v in event.headers}
                elif isinstance(event, events.DataReceived):
                    answer += event.data
                    connection.acknowledge_received_data(event.flow_controlled_length, stream)
                elif isinstance(event, events.StreamEnded):
                    return headers, answer
                elif isinstance(event, events.ConnectionTerminated) or (
                    isinstance(event, events.StreamReset) and event.stream_id == stream
                ):
                    raise ConnectionResetError(f"HTTP/2 error {event.error_code}")

    def close(self) -> None:
        link, self._link = self._link, None
        if link:
            link[0].close()

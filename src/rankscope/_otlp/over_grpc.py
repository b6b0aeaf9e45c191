"""OTLP/gRPC, sending requests that are already serialized."""

from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import grpc
from google.rpc.error_details_pb2 import RetryInfo
from google.rpc.status_pb2 import Status

from rankscope import __version__
from rankscope._core.faults import describe
from rankscope._core.settings import Target
from rankscope._otlp.messages import SHAPES
from rankscope._otlp.reply import Outcome, Reply, accepted

_PASSING = {"CANCELLED", "DEADLINE_EXCEEDED", "ABORTED", "OUT_OF_RANGE", "UNAVAILABLE", "DATA_LOSS"}
_LOCKED_OUT = {"UNAUTHENTICATED", "PERMISSION_DENIED", "UNIMPLEMENTED"}
_COMPRESSION = {"gzip": grpc.Compression.Gzip, "deflate": grpc.Compression.Deflate}
_OPTIONS = (
    ("grpc.primary_user_agent", f"rankscope/{__version__}"),
    # Otherwise a new channel inherits the old one's back-off, which grows to two minutes.
    ("grpc.use_local_subchannel_pool", 1),
)


def _retry_delay(error: Any) -> float | None:
    trailers = dict(error.trailing_metadata() or ())
    info, found = RetryInfo(), "google.rpc.retryinfo-bin" in trailers
    if found:
        info.ParseFromString(trailers["google.rpc.retryinfo-bin"])
    for detail in Status.FromString(trailers.get("grpc-status-details-bin", b"")).details:
        found |= detail.Unpack(info)
    return float(info.retry_delay.ToNanoseconds()) / 1e9 if found else None


def _read_error(error: Any) -> Reply:
    code, said, delay = error.code().name, error.details() or "", _retry_delay(error)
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
        self._channel: grpc.Channel | None = None

    def _open(self) -> grpc.Channel:
        target = self._target
        address = urlsplit(target.endpoint).netloc if "://" in target.endpoint else target.endpoint
        compression = _COMPRESSION.get(target.compression)
        if target.insecure:
            return grpc.insecure_channel(address, _OPTIONS, compression)
        files = (target.certificate, target.client_key, target.client_certificate)
        contents = [Path(file).read_bytes() if file else None for file in files]
        credentials = grpc.ssl_channel_credentials(*contents)
        return grpc.secure_channel(address, credentials, _OPTIONS, compression)

    def send(self, payload: bytes) -> Reply:
        target, shape = self._target, SHAPES[self._target.signal]
        try:
            self._channel = self._channel or self._open()
            export: Any = self._channel.unary_unary(
                f"/{shape.service}/Export", response_deserializer=shape.response.FromString
            )
            response = export(payload, target.timeout, tuple(target.headers.items()))
        except grpc.RpcError as error:
            if error.code() is grpc.StatusCode.UNAVAILABLE:
                self.close()
            return _read_error(error)
        except (OSError, ValueError) as error:  # A missing key file, or an illegal header.
            return Reply(Outcome.LOCKED_OUT, describe(error))
        return accepted(target.signal, response)

    def close(self) -> None:
        channel, self._channel = self._channel, None
        if channel:
            channel.close()

"""What the two transports share, and what became of a request in terms that hold for both."""

import gzip
import zlib
from enum import Enum, auto
from typing import NamedTuple, Protocol

from google.protobuf.message import DecodeError

from rankscope import __version__
from rankscope._base.records import Signal
from rankscope._base.settings import Target
from rankscope._export.otlp.messages import SCHEMAS

USER_AGENT = f"rankscope/{__version__}"


class Outcome(Enum):
    ACCEPTED = auto()
    LATER = auto()
    """A passing failure."""
    LOCKED_OUT = auto()
    """Wrong credentials, certificate or address: the data is good, and the user can mend it."""
    TOO_LARGE = auto()
    REFUSED = auto()


class Reply(NamedTuple):
    outcome: Outcome
    detail: str = ""
    retry_after: float | None = None
    rejected: int = 0


class Transport(Protocol):
    def send(self, payload: bytes) -> Reply: ...

    def close(self) -> None: ...


def accepted(signal: Signal, body: bytes) -> Reply:
    try:
        partial = SCHEMAS[signal].response.FromString(body).partial_success
    except DecodeError:
        return Reply(Outcome.ACCEPTED)
    rejected = getattr(partial, SCHEMAS[signal].rejected)
    return Reply(Outcome.ACCEPTED, partial.error_message, None, rejected)


def http_outcome(status: int) -> Outcome:
    if status in (408, 429, 502, 503, 504):
        return Outcome.LATER
    if status in (401, 403, 404, 405, 407, 415):
        return Outcome.LOCKED_OUT
    return Outcome.TOO_LARGE if status == 413 else Outcome.REFUSED


def compress(payload: bytes, compression: str) -> bytes:
    if compression == "gzip":
        return gzip.compress(payload, compresslevel=1, mtime=0)
    return zlib.compress(payload, 1) if compression == "deflate" else payload


def connect(target: Target) -> Transport:
    # Sockets import this on first use, which a fork must not catch half done.
    import encodings.idna  # noqa: F401

    if target.protocol == "grpc":
        from rankscope._export.otlp.over_grpc import GrpcTransport

        return GrpcTransport(target)
    from rankscope._export.otlp.over_http import HttpTransport

    return HttpTransport(target)

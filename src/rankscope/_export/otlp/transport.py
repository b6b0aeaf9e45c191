"""The interface of the HTTP and gRPC transports, and the result of sending one request."""

from enum import Enum, auto
from typing import NamedTuple, Protocol

from google.protobuf.message import DecodeError

from rankscope import __version__
from rankscope._base.records import Signal
from rankscope._export.otlp.messages import SCHEMAS

USER_AGENT = f"rankscope/{__version__}"


class Outcome(Enum):
    ACCEPTED = auto()
    LATER = auto()
    """The failure is temporary, so the request should be sent again."""
    LOCKED_OUT = auto()
    """The credentials, certificate or address are wrong. The data is worth keeping."""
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
    """Read a successful response, which may still say that some items were rejected."""
    try:
        partial = SCHEMAS[signal].response.FromString(body).partial_success
    except DecodeError:
        return Reply(Outcome.ACCEPTED)
    rejected = getattr(partial, SCHEMAS[signal].rejected)
    return Reply(Outcome.ACCEPTED, partial.error_message, None, rejected)

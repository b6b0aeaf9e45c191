"""What became of one request, in terms that hold for both transports."""

from enum import Enum, auto
from typing import Any, NamedTuple, Protocol

from rankscope._core.records import Signal
from rankscope._core.settings import Target
from rankscope._otlp.messages import SHAPES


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


def accepted(signal: Signal, response: Any) -> Reply:
    partial = response.partial_success
    return Reply(
        Outcome.ACCEPTED, partial.error_message, None, getattr(partial, SHAPES[signal].rejected)
    )


def connect(target: Target) -> Transport:
    if target.protocol == "grpc":
        from rankscope._otlp.over_grpc import GrpcTransport

        return GrpcTransport(target)
    from rankscope._otlp.over_http import HttpTransport

    return HttpTransport(target)

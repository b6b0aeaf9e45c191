"""The events API of `tensorplay.distributed.elastic`."""

import os
import socket
import time
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Protocol

from rankscope._base import names as _names
from rankscope._base.errors import Guard
from rankscope._export.destinations import KNOWN
from rankscope._instruments import eventlog

__all__ = [
    "Event",
    "EventSource",
    "NodeState",
    "RdzvEvent",
    "construct_and_record_rdzv_event",
    "get_logging_handler",
    "record",
    "record_rdzv_event",
    "register_event_handler",
]

_RENDEZVOUS = "rdzv_logger"


class EventSource(str, Enum):
    AGENT = "AGENT"
    WORKER = "WORKER"
    RDZV = "RDZV"


class NodeState(str, Enum):
    INITIALIZED = "INITIALIZED"
    STARTING = "STARTING"
    RUNNING = "RUNNING"
    SUCCEEDED = "SUCCEEDED"
    FAILED = "FAILED"
    HEALTHY = "HEALTHY"
    UNHEALTHY = "UNHEALTHY"
    CLOSED = "CLOSED"
    STOPPED = "STOPPED"


@dataclass(init=False)
class Event:
    """`created` is in milliseconds. torch's `name` and `timestamp` work as keywords too."""

    source: EventSource
    event_type: str
    metadata: dict[str, Any]
    created: int

    def __init__(
        self,
        source: EventSource,
        event_type: str = "",
        metadata: dict[str, Any] | None = None,
        created: int | None = None,
        *,
        name: str = "",
        timestamp: int | None = None,
    ) -> None:
        self.source = source
        self.event_type = event_type or name
        self.metadata = {} if metadata is None else metadata
        given = timestamp if created is None else created
        self.created = time.time_ns() // 10**6 if given is None else given

    @property
    def name(self) -> str:
        return self.event_type

    @property
    def timestamp(self) -> int:
        return self.created


@dataclass
class RdzvEvent:
    """`created` is in seconds."""

    run_id: str
    message: str
    node_state: NodeState
    hostname: str = ""
    pid: int = 0
    master_endpoint: str = ""
    rank: int | None = None
    local_rank: int | None = None
    rendezvous_id: str = ""
    created: float = field(default_factory=time.time)


class _EventHandler(Protocol):
    def record(self, event: Any) -> None: ...


@dataclass(frozen=True)
class _BuiltInHandler:
    """Sends events to one of rankscope's destinations, or with None to the configured ones."""

    destination: str | None

    def record(self, event: Any) -> None:
        if self.destination == "null":
            return
        if not isinstance(event, RdzvEvent):
            eventlog.emit_object(event, self.destination)
            return
        state = eventlog.label(event.node_state)
        eventlog.emit(
            f"{_names.RDZV_PREFIX}{state}",
            eventlog.rendezvous_fields(event),
            milliseconds=event.created * 1000,
            body=event.message,
            destination=self.destination,
        )


_handlers: dict[str | None, _EventHandler] = {}


def register_event_handler(destination: str, handler: _EventHandler) -> None:
    _handlers[destination] = handler


def get_logging_handler(destination: str | None = None) -> _EventHandler:
    """The handler registered for `destination`, else rankscope's. An unknown name discards."""
    if destination in _handlers:
        return _handlers[destination]
    if destination in (None, _RENDEZVOUS):
        return _BuiltInHandler(None)
    return _BuiltInHandler(destination if destination in KNOWN else "null")


def record(event: Event | RdzvEvent, destination: str | None = None) -> None:
    with Guard("recording a tensorplay event"):
        get_logging_handler(destination).record(event)


def record_rdzv_event(event: RdzvEvent) -> None:
    record(event, _RENDEZVOUS)


def construct_and_record_rdzv_event(
    node_state: NodeState, run_id: str, message: str, **kwargs: Any
) -> None:
    event = RdzvEvent(
        run_id,
        message,
        node_state,
        socket.gethostname(),
        os.getpid(),
        kwargs.get("master_endpoint", ""),
        kwargs.get("rank"),
        kwargs.get("local_rank"),
        kwargs.get("rendezvous_id", run_id),
    )
    record_rdzv_event(event)

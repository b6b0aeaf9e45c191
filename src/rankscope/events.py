"""torchelastic's events. Each becomes an OpenTelemetry log record and a span event."""

from __future__ import annotations

import dataclasses
import json
import logging
import os
import sys
import traceback
from enum import Enum
from typing import Any

from rankscope._base import records
from rankscope._base.errors import Guard, on_own_thread
from rankscope._export.destinations import check_destination
from rankscope._instruments import eventlog
from rankscope._telemetry import runtime as _runtime

__all__ = [
    "Event",
    "EventMetadataValue",
    "EventSource",
    "NodeState",
    "RdzvEvent",
    "construct_and_record_rdzv_event",
    "get_logging_handler",
    "record",
    "record_rdzv_event",
]

EventMetadataValue = str | int | float | bool | None

_RENDEZVOUS = "dynamic_rendezvous"


class EventSource(str, Enum):
    AGENT = "AGENT"
    WORKER = "WORKER"


class NodeState(str, Enum):
    INIT = "INIT"
    RUNNING = "RUNNING"
    SUCCEEDED = "SUCCEEDED"
    FAILED = "FAILED"


class _AsJson:
    def serialize(self: Any) -> str:
        """The event as JSON, byte for byte as torch writes it."""
        return json.dumps(dataclasses.asdict(self))

    def __str__(self) -> str:
        return self.serialize()


@dataclasses.dataclass
class Event(_AsJson):
    """Something that happened in a job. `timestamp` is in milliseconds, and 0 means now."""

    name: str
    source: EventSource
    timestamp: int = 0
    metadata: dict[str, Any] = dataclasses.field(default_factory=dict)

    @staticmethod
    def deserialize(data: str | Event) -> Event:
        if not isinstance(data, str):
            return data
        fields = json.loads(data)
        return Event(**fields | {"source": EventSource[fields["source"]]})


@dataclasses.dataclass
class RdzvEvent(_AsJson):
    """A step that a node took in a rendezvous."""

    name: str
    run_id: str
    message: str
    hostname: str
    pid: int
    node_state: NodeState
    master_endpoint: str = ""
    rank: int | None = None
    local_id: int | None = None
    error_trace: str = ""

    @staticmethod
    def deserialize(data: str | RdzvEvent) -> RdzvEvent:
        if not isinstance(data, str):
            return data
        fields = json.loads(data)
        return RdzvEvent(**fields | {"node_state": NodeState[fields["node_state"]]})


def record(event: Event, destination: str | None = None) -> None:
    """Send an event to the configured destinations, or to the one named. It may be torch's own.

    Raises:
        ValueError: if there is no such destination.
    """
    if destination is None:
        eventlog.emit_object(event)
    else:
        _record_through_handler(event, destination)


def record_rdzv_event(event: RdzvEvent) -> None:
    _record_through_handler(event, _RENDEZVOUS)


def construct_and_record_rdzv_event(
    run_id: str,
    message: str,
    node_state: NodeState,
    name: str = "",
    hostname: str = "",
    pid: int | None = None,
    master_endpoint: str = "",
    local_id: int | None = None,
    rank: int | None = None,
) -> None:
    """Record a rendezvous event named after its caller. A `FAILED` one carries the traceback."""
    if isinstance(get_logging_handler(_RENDEZVOUS), logging.NullHandler):
        return
    caller = sys._getframe(1).f_code
    event = RdzvEvent(
        name=f"{os.path.basename(caller.co_filename)}:{name or caller.co_name}",
        run_id=run_id,
        message=message,
        hostname=hostname or os.uname().nodename,  # The qualified name would mean a DNS lookup.
        pid=pid or os.getpid(),
        node_state=node_state,
        master_endpoint=master_endpoint,
        rank=rank,
        local_id=local_id,
        error_trace=traceback.format_exc() if node_state == NodeState.FAILED else "",
    )
    record_rdzv_event(event)


class _DestinationHandler(logging.Handler):
    """A handler for serialized events, as torch logs them, and for ordinary messages."""

    def __init__(self, destination: str | None) -> None:
        super().__init__()
        self.destination = destination

    def handle(self, record: logging.LogRecord) -> bool:
        """Skip the handler's lock. It is not needed, and starting the pipeline could deadlock."""
        if wanted := bool(self.filter(record)):
            self.emit(record)
        return wanted

    def emit(self, record: logging.LogRecord) -> None:
        if on_own_thread():  # What an exporter logs must not become something to export.
            return
        with Guard("recording a log message"):
            text = self.format(record)
            if event := _parse(text):
                eventlog.emit_object(event, self.destination)
            elif pipeline := _runtime.routing() if self.destination else _runtime.current():
                severity = _LEVELS[min(record.levelno // 10, len(_LEVELS) - 1)]
                when, body = int(record.created * 1e9), pipeline.cleaner.text(text)
                log = records.Log(when, severity, body, {}, "", pipeline.tracer.current())
                pipeline.send_log(log, self.destination)


_LEVELS = (records.DEBUG, records.DEBUG, records.INFO, records.WARN, records.ERROR, records.FATAL)


def _parse(text: str) -> Event | RdzvEvent | None:
    if text.startswith('{"name":'):
        for kind in (Event, RdzvEvent):
            try:
                return kind.deserialize(text)
            except (ValueError, KeyError, TypeError):
                pass
    return None


_NULL_HANDLER = logging.NullHandler()
_handlers: dict[str, _DestinationHandler] = {}
_events_loggers: dict[str, logging.Logger] = {}


def get_logging_handler(destination: str = "null") -> logging.Handler:
    """A handler that leads to `destination`. `"dynamic_rendezvous"` means the configured ones."""
    if destination == "null" or (destination == _RENDEZVOUS and _runtime.current() is None):
        return _NULL_HANDLER
    if destination != _RENDEZVOUS:
        check_destination(destination)
    if destination not in _handlers:
        target = None if destination == _RENDEZVOUS else destination
        _handlers[destination] = _DestinationHandler(target)
    return _handlers[destination]


def _get_or_create_logger(destination: str = "null") -> logging.Logger:
    """It has torch's private name, because code written for torch calls it and tests patch it."""
    handler = get_logging_handler(destination)
    if destination not in _events_loggers:
        logger = _events_loggers[destination] = logging.getLogger(f"rankscope-events-{destination}")
        logger.setLevel(logging.INFO)
        logger.propagate = False
    _events_loggers[destination].handlers = [handler]
    return _events_loggers[destination]


def _record_through_handler(event: Event | RdzvEvent, destination: str) -> None:
    handler = get_logging_handler(destination)
    if isinstance(handler, _DestinationHandler):
        eventlog.emit_object(event, handler.destination)
    elif not isinstance(handler, logging.NullHandler):  # The caller has patched in their own.
        with Guard(f"the event handler for {destination!r}"):
            _get_or_create_logger(destination).info(event.serialize())

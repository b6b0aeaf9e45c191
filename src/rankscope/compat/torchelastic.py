"""The events API of the standalone torchelastic 0.2.1."""

import abc
import time
from dataclasses import dataclass
from typing import Any

from rankscope._base import names as _names
from rankscope._base.errors import Guard
from rankscope._instruments import eventlog

__all__ = [
    "ConsoleEventHandler",
    "Event",
    "EventHandler",
    "NullEventHandler",
    "configure",
    "record",
    "record_event",
]


@dataclass
class Event:
    name: str
    type: str = "torchelastic"
    metadata: dict[str, Any] | None = None
    timestamp: int = 0


class EventHandler(abc.ABC):
    @abc.abstractmethod
    def record(self, event: Event) -> None:
        """Receive one event."""


class NullEventHandler(EventHandler):
    def record(self, event: Event) -> None:
        """Discard the event."""


class ConsoleEventHandler(EventHandler):
    def record(self, event: Event) -> None:
        print(f"[{event.timestamp}] {event.type}:{event.name}")


_handlers: dict[str, EventHandler] = {}


def configure(handler: EventHandler, event_type: str = "") -> None:
    """Give one type of event, or by default all, to `handler` in place of OpenTelemetry."""
    _handlers[event_type or ""] = handler


def record_event(event: Event) -> None:
    with Guard("recording a torchelastic event"):
        if event.metadata is None:
            event.metadata = {}
        handler = _handlers.get(event.type, _handlers.get(""))
        if handler is None:
            fields = {_names.EVENT_TYPE: event.type}
            eventlog.emit(event.name, fields, event.metadata, milliseconds=event.timestamp)
        else:
            handler.record(event)


def record(
    event_name: str, event_type: str = "torchelastic", metadata: dict[str, Any] | None = None
) -> None:
    record_event(Event(event_name, event_type, metadata, time.time_ns() // 10**6))

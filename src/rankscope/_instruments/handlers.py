"""torch's metric handlers, which take OpenTelemetry's place for a group."""

import abc
import time
from typing import Any, NamedTuple

from rankscope._base.errors import Guard
from rankscope._base.state import process


class MetricData(NamedTuple):
    timestamp: float
    group_name: str | None
    name: str
    value: Any


class MetricHandler(abc.ABC):
    @abc.abstractmethod
    def emit(self, metric_data: MetricData) -> None:
        """Receive one value."""


# The handlers by group. The key None stands for every group that has no handler of its own.
_handlers: dict[str | None, MetricHandler] = {}


def set_handler(group: str | None, handler: MetricHandler | None) -> None:
    if handler is None:
        _handlers.pop(group, None)
    else:
        _handlers[group] = handler
    for notify in process.on_change:
        notify()


def handler_for(group: str | None) -> MetricHandler | None:
    return _handlers.get(group, _handlers.get(None))


def emit(handler: MetricHandler, group: str | None, name: str, value: Any) -> None:
    with Guard(f"metric handler {type(handler).__name__}"):
        handler.emit(MetricData(time.time(), group, name, value))

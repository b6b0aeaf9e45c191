"""Exporting what is recorded through torchelastic's own `events` and `metrics` modules."""

import functools
import json
import logging
import re
import threading
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

from rankscope._base import names
from rankscope._base.errors import Guard
from rankscope._base.interpreter import patching
from rankscope._base.records import DEBUG, Kind, SpanRef
from rankscope._instruments import eventlog
from rankscope._instruments.meter import record_value
from rankscope._telemetry import runtime

_AGENT_METRIC = re.compile(r"workers\..+\.(\w+)")
_AGENT_GAUGES = ("remaining_restarts", "flakiness")
_IDENTITY = {
    "global_rank": names.RANK,
    "local_rank": names.LOCAL_RANK,
    "group_rank": names.NODE_RANK,
    "run_id": names.RUN_ID,
}


class TorchEvent(NamedTuple):
    name: str
    fields: dict[str, Any]
    metadata: dict[str, Any]
    milliseconds: int = 0
    body: str | None = None
    state: str | None = None

    def emit(self, span: SpanRef | None = None) -> None:
        name, fields, metadata, milliseconds, body, state = self
        eventlog.emit(
            name, fields, metadata, milliseconds=milliseconds, body=body, state=state, span=span
        )


event_sink: Callable[[TorchEvent], None] | None = None
"""Set by a launcher that puts torch's events on its own spans."""


def deliver(event: TorchEvent) -> None:
    (event_sink or TorchEvent.emit)(event)


def instrument_torch() -> None:
    """Export what is recorded through `torch.distributed.elastic`'s own events and metrics.

    torch's handlers keep working as they did. Calling this again changes nothing.

    Raises:
        ImportError: if torch is not installed.
    """
    from torch.distributed.elastic import events, metrics

    if not patching.first_time("torch", "events and metrics"):
        return
    patching.wrap(metrics.api.MetricStream, "add_value", "export of torch's metrics", _add_value)
    # Callers import `record` by name, but it looks this function up on every call.
    patching.wrap(events, "_get_or_create_logger", "export of torch's events", _get_logger)
    table = patching.find(events.handlers, "_log_handlers", "export of rendezvous events")
    if table and isinstance(table.get("dynamic_rendezvous"), logging.NullHandler):
        # torch does not build a rendezvous event at all while the handler is a NullHandler.
        table["dynamic_rendezvous"] = _DiscardingHandler()


class _DiscardingHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        pass


class _ForwardingLogger:
    """Stands in for torch's event logger. Unlike a handler, it is not subject to `LOGLEVEL`."""

    def __init__(self, logger: logging.Logger) -> None:
        self._logger = logger

    def __getattr__(self, name: str) -> Any:
        return getattr(self._logger, name)

    def info(self, text: str, *args: Any, **kwargs: Any) -> None:
        with Guard("exporting one of torch's events"):
            _forward(json.loads(text))
        self._logger.info(text, *args, stacklevel=2, **kwargs)


def _get_logger(
    original: Callable[..., logging.Logger], *args: Any, **kwargs: Any
) -> _ForwardingLogger:
    return _ForwardingLogger(original(*args, **kwargs))


def _forward(raw: dict[str, Any]) -> None:
    if "node_state" not in raw:
        metadata = _unpack(raw["metadata"] or {})
        fields = {names.EVENT_SOURCE: raw["source"]}
        if raw["name"].startswith("torchelastic."):
            fields |= {ours: metadata[key] for key, ours in _IDENTITY.items() if key in metadata}
        deliver(TorchEvent(raw["name"], fields, metadata, raw["timestamp"]))
        return
    state, fields = raw["node_state"], eventlog.rendezvous_fields(SimpleNamespace(**raw))
    beating = threading.current_thread().name.startswith("RendezvousKeepAliveTimer")
    if not beating or state == "FAILED":
        deliver(TorchEvent(raw["name"], fields, {}, 0, raw["message"], state))
    elif "_keep_alive" in raw["name"] and (pipeline := runtime.current()):
        span = pipeline.tracer.current()
        eventlog.emit(raw["name"], fields, body=raw["message"], severity=DEBUG, span=span)


def _unpack(metadata: dict[str, Any]) -> dict[str, Any]:
    """torch nests half of an agent event's metadata in a JSON string, as one-element lists."""
    try:
        nested = dict(json.loads(metadata["metadata"]))
    except (KeyError, TypeError, ValueError):
        return metadata
    flat = {key: value for key, value in metadata.items() if key != "metadata"}
    for key, value in nested.items():
        flat.setdefault(key, value[0] if isinstance(value, list) and len(value) == 1 else value)
    return {key: value for key, value in flat.items() if value is not None}


@functools.lru_cache(256)
def _kind(name: str) -> Kind | None:
    if match := _AGENT_METRIC.fullmatch(name):
        return "gauge" if match[1] in _AGENT_GAUGES else "counter"
    return None


def _add_value(original: Any, metric_name: str, metric_value: Any) -> None:
    stream = original.__self__
    record_value(metric_name, metric_value, stream.group_name, _kind(str(metric_name)))
    original(metric_name, metric_value)

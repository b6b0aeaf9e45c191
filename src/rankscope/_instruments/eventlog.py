"""Sending events to the pipeline, whether they come from torch's API or from one in `compat`."""

import time
from enum import Enum
from typing import Any

from rankscope._base import names
from rankscope._base.errors import contain, count_dropped
from rankscope._base.records import ERROR, INFO, WARN, SpanRef
from rankscope._base.values import as_number
from rankscope._telemetry import runtime

_SEVERITIES = {"FAILED": ERROR, "UNHEALTHY": WARN, "TERMINATED": WARN, "UNKNOWN": WARN}
_LATEST_MS = 2**63 // 10**6
_RDZV_FIELDS = ("master_endpoint", "rank", "local_id", "local_rank", "rendezvous_id")


def label(value: Any) -> Any:
    return value._value_ if isinstance(value, Enum) else value


def _time_ns(milliseconds: Any) -> int:
    number = as_number(milliseconds) or 0
    return int(number * 10**6) if 0 < number < _LATEST_MS else time.time_ns()


def emit(
    name: Any,
    fields: dict[str, Any],
    metadata: Any = None,
    *,
    milliseconds: Any = 0,
    body: Any = None,
    state: Any = None,
    severity: int = 0,
    destination: str | None = None,
    span: SpanRef | None = None,
) -> None:
    """Send an event. With no `state`, it is read from the metadata or the end of the name."""
    try:
        pipeline = runtime.current() if destination is None else runtime.routing()
        if pipeline is None:
            return
        clean = pipeline.cleaner
        name, attributes = clean.name(name), clean.attributes(metadata)
        state = state or attributes.get("state") or name.rpartition(".")[2]
        severity = severity or (_SEVERITIES.get(state, INFO) if isinstance(state, str) else INFO)
        for key, value in (*fields.items(), (names.EVENT_NAME, name)):
            if key in attributes:
                attributes[f"metadata.{key}"] = attributes[key]
            attributes[key] = clean.field(value)
        text = name if body is None else clean.text(body)
        when = _time_ns(milliseconds)
        pipeline.send_event(name, when, severity, text, attributes, span, destination)
    except Exception as error:
        contain("recording an event", error)
        count_dropped("logs", "invalid_value")


def rendezvous_fields(event: Any) -> dict[str, Any]:
    fields = {
        names.RDZV_STATE: label(event.node_state),
        names.RUN_ID: event.run_id,
        names.HOST: event.hostname,
        names.PID: event.pid,
        names.STACKTRACE: getattr(event, "error_trace", None),
        **{names.RDZV_PREFIX + field: getattr(event, field, None) for field in _RDZV_FIELDS},
    }
    return {key: value for key, value in fields.items() if value is not None and value != ""}


def emit_object(event: Any, destination: str | None = None) -> None:
    """Send anything that is shaped like torch's `Event` or `RdzvEvent`."""
    try:
        if hasattr(event, "node_state"):
            fields = rendezvous_fields(event)
            state = fields.get(names.RDZV_STATE)
            emit(event.name, fields, body=event.message, state=state, destination=destination)
        else:
            fields, when = {names.EVENT_SOURCE: label(event.source)}, event.timestamp
            emit(event.name, fields, event.metadata, milliseconds=when, destination=destination)
    except Exception as error:
        contain(f"recording a {type(event).__name__} as an event", error)
        count_dropped("logs", "invalid_value")

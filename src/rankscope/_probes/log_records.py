"""Sending the job's log records to the supervisor, as they are about to be written out."""

import json
import logging
import os
import sys
import threading
from typing import Any

from rankscope._base import names, patching
from rankscope._base.errors import count_dropped
from rankscope._base.status import LogRecord
from rankscope._base.values import MAX_TEXT
from rankscope._probes.channel import Channel
from rankscope._telemetry import runtime

_STANDARD_FIELDS = {*vars(logging.makeLogRecord({})), "message", "asctime", "taskName"}
# These pass a record on, or lay it out in a way that its lines could not be recognised by.
_INDIRECT = ("rich.", "opentelemetry.")


def _plain(value: object) -> str:
    # Anything else could run the job's code, or wait for a GPU.
    return str(value) if isinstance(value, os.PathLike) else f"<{type(value).__name__}>"


_encode = json.JSONEncoder(skipkeys=True, separators=(",", ":"), default=_plain).encode


def _fields(record: logging.LogRecord, text: str) -> dict[str, Any]:
    fields = {key: value for key, value in vars(record).items() if key not in _STANDARD_FIELDS}
    if isinstance(record.exc_info, tuple) and record.exc_info[0]:
        fields[names.EXCEPTION_TYPE] = record.exc_info[0].__name__
        if record.exc_text and record.exc_text in text:
            fields[names.EXCEPTION_MESSAGE] = str(record.exc_info[1])
            fields[names.STACKTRACE] = record.exc_text
    return fields


def _current_span() -> tuple[int, int, bool] | None:
    if pipeline := runtime.started():
        return found if (found := pipeline.tracer.current()).span_id else None
    # Without that module there is no span, and importing it would slow every start.
    current = getattr(sys.modules.get("opentelemetry.trace"), "get_current_span", None)
    span = current and current().get_span_context()
    return (
        (span.trace_id, span.span_id, span.trace_flags.sampled) if span and span.is_valid else None
    )


def _stream_name(handler: logging.Handler) -> str:
    stream = getattr(handler, "stream", handler)
    return "stdout" if stream is sys.stdout else "stderr" if stream is sys.stderr else ""


class LogSender:
    """A record counts once a handler formats it, so the job's levels and filters all hold."""

    def __init__(self) -> None:
        self.channel: Channel | None = None
        self._latest = threading.local()
        patching.observe(logging.Handler, "format", after=self._on_format)

    def _on_format(self, text: str, handler: logging.Handler, record: logging.LogRecord) -> None:
        is_indirect = hasattr(handler, "enqueue") or type(handler).__module__.startswith(_INDIRECT)
        if not self.channel or is_indirect or type(text) is not str or len(text) > MAX_TEXT:
            return
        to_file = isinstance(handler, logging.FileHandler)
        to_file = to_file and not getattr(handler, "baseFilename", "").startswith("/dev/")
        sent: LogRecord = {} if to_file else {"text": text}
        latest, identity = vars(self._latest), (id(record), record.created)
        if latest.get("identity") == identity:  # Another handler has the same record.
            if latest["sent"] and sent:
                self._send(sent)
            return
        latest["identity"], latest["sent"] = identity, False
        latest["sent"] = self._send(sent | self._describe(record, text, handler))
        if to_file and not latest["sent"]:
            count_dropped("logs", "queue_full")

    def _describe(self, record: logging.LogRecord, text: str, handler: Any) -> LogRecord:
        message = vars(record).get("message")
        # A formatter may hide a secret, so what it leaves out is left out.
        is_shown = isinstance(message, str) and message in text
        fields = _fields(record, text) if is_shown else {}
        fields |= {names.LOGGER: record.name, names.CODE_FILE: record.pathname}
        fields |= {names.CODE_LINE: record.lineno, names.CODE_FUNCTION: record.funcName}
        return {
            "time": int(record.created * 1e9),
            "level": record.levelno or 0,
            "message": str(message) if is_shown else text,
            "fields": fields,
            "stream": _stream_name(handler),
            "span": _current_span(),
        }

    def _send(self, record: LogRecord) -> bool:
        try:
            data = _encode(record)
        except (ValueError, RecursionError):  # A field that holds itself.
            return False
        return self.channel is not None and self.channel.send_record(data.encode())

"""Sending the job's log records to the supervisor, as they are about to be written out."""

import functools
import io
import json
import logging
import os
import sys
import threading
from typing import Literal

from rankscope._base import names
from rankscope._base.errors import contain, count_dropped
from rankscope._base.interpreter import patching
from rankscope._base.values import MAX_TEXT
from rankscope._probes.channel import Channel
from rankscope._telemetry import runtime

# A record's standard attributes come first, then the job's `extra` ones, then the formatter's.
_STANDARD_COUNT = len(vars(logging.LogRecord("", 0, "", 0, "", (), None)))
_FORMATTERS_FIELDS = ("message", "asctime")
# These packages' handlers forward a record, or reshape it so that its lines cannot be matched.
_INDIRECT = ("rich.", "opentelemetry.")
# The limits on unread bytes. That of printed records is low, as their lines are captured anyway.
_MAX_UNREAD_PRINTED, _MAX_UNREAD = 4 * 2**20, 64 * 2**20

Route = Literal["indirect", "file", "stdout", "stderr", ""]
"""Where a handler writes. It is empty if unknown, and the record is then assumed to be printed."""


def _plain(value: object) -> str:
    # `str` of anything but a path could run the job's code, or wait for a GPU.
    return str(value) if isinstance(value, os.PathLike) else f"<{type(value).__name__}>"


_encode = json.JSONEncoder(skipkeys=True, separators=(",", ":"), default=_plain).encode


def _encodable(value: object) -> object:
    try:
        _encode(value)
    except (ValueError, RuntimeError):  # It contains itself, or another thread is changing it.
        return _plain(value)
    return value


def _extra_fields(record: logging.LogRecord, text: str) -> dict[str, object]:
    """What the job passed as `extra`, and the exception."""
    added = list(vars(record).items())[_STANDARD_COUNT:]
    fields = {k: v for k, v in added if type(k) is str and k not in _FORMATTERS_FIELDS}
    if record.exc_info and isinstance(record.exc_info, tuple) and record.exc_info[0]:
        fields[names.EXCEPTION_TYPE] = record.exc_info[0].__name__
        if record.exc_text and record.exc_text in text:
            fields[names.EXCEPTION_MESSAGE] = _message_of(record.exc_info[1])
            fields[names.STACKTRACE] = record.exc_text
    return fields


def _as_json(record: logging.LogRecord, text: str, route: Route) -> str:
    """A `messages.LogRecord`. `text` is the record as its handler has formatted it."""
    if isinstance(message := vars(record).get("message"), str) and message in text:
        fields = _extra_fields(record, text)
    else:  # The formatter may be hiding a secret, so only what it printed is sent.
        message, fields = text, {}
    fields[names.LOGGER], fields[names.CODE_FILE] = record.name, record.pathname
    fields[names.CODE_LINE], fields[names.CODE_FUNCTION] = record.lineno, record.funcName
    entry = {
        "time": int(record.created * 1e9),
        "level": int(record.levelno or 0),
        "message": message,
        "fields": fields,
        "span": _current_span(),
        "stream": "" if route == "file" else route,
    }
    if route != "file":
        entry["text"] = text
    try:
        return _encode(entry)
    except (ValueError, RuntimeError):
        return _encode(entry | {"fields": {k: _encodable(v) for k, v in fields.items()}})


def _message_of(error: object) -> str:
    try:
        return str(error)
    except Exception:
        return ""


def _current_span() -> tuple[int, int, bool] | None:
    """The supervisor gives a record that has no span the span of its worker."""
    if pipeline := runtime.started():
        return pipeline.tracer.current() if pipeline.current_context() else None
    # Without that module there is no span, and importing it would slow every start.
    current = getattr(sys.modules.get("opentelemetry.trace"), "get_current_span", None)
    span = current and current().get_span_context()
    if not (span and span.is_valid):
        return None
    return span.trace_id, span.span_id, span.trace_flags.sampled


def _route(handler: logging.Handler) -> Route:
    if hasattr(handler, "enqueue") or type(handler).__module__.startswith(_INDIRECT):
        return "indirect"
    path, stream = None, getattr(handler, "stream", handler)
    if isinstance(handler, logging.FileHandler):
        path = getattr(handler, "baseFilename", "")
    elif type(stream) is io.TextIOWrapper:
        path = getattr(stream, "name", None)
    if isinstance(path, str) and not path.startswith(("/dev/", "/proc/", "<")):
        return "file"
    return "stdout" if stream is sys.stdout else "stderr" if stream is sys.stderr else ""


class _Latest(threading.local):
    """The record that this thread saw last. A record is seen once for each of its handlers."""

    seen: tuple[int, float] | None = None
    unsent: tuple[int, float] | None = None


class LogSender:
    """Sends a record when a handler formats it, so the job's levels and filters all apply."""

    def __init__(self) -> None:
        self.channel: Channel | None = None
        self._latest = _Latest()
        original, on_format = logging.Handler.format, self._on_format

        # Unlike the wrapper of `patching.observe`, this one has the method's own signature.
        @functools.wraps(original)
        def format(self: logging.Handler, record: logging.LogRecord) -> str:
            try:
                text = original(self, record)
            except BaseException as error:
                patching.set_traceback(error, error.__traceback__ and error.__traceback__.tb_next)
                raise
            try:
                on_format(self, record, text)
            except Exception as error:
                contain("sending a log record", error)
            return text

        logging.Handler.format = format  # type: ignore[method-assign]

    def _on_format(self, handler: logging.Handler, record: logging.LogRecord, text: str) -> None:
        channel, latest = self.channel, self._latest
        if not (channel and type(text) is str and isinstance(record, logging.LogRecord)):
            return
        route = _route(handler)
        is_printed = route != "file"
        # The supervisor cuts a very long line, and could then not match it with its record.
        if route == "indirect" or (is_printed and len(text) > MAX_TEXT):
            return
        if latest.seen == (identity := (id(record), record.created)):
            if is_printed and latest.unsent != identity:
                channel.records.write(_encode({"text": text}), _MAX_UNREAD)
            return
        latest.seen, line = identity, _as_json(record, text, route)
        if not channel.records.write(line, _MAX_UNREAD_PRINTED if is_printed else _MAX_UNREAD):
            latest.unsent = identity
            count_dropped("logs", "queue_full", int(not is_printed))

"""Sending the job's log records to the supervisor, as they are about to be written out."""

import functools
import io
import json
import logging
import math
import os
import sys
import threading
from json.encoder import encode_basestring_ascii as quote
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


def _field(key: str, value: object) -> str:
    """As a member of a JSON object, with its comma."""
    if type(value) is str:
        return f"{quote(key)}:{quote(value)},"
    try:
        is_number = type(value) is int or (type(value) is float and math.isfinite(value))
        return f"{quote(key)}:{value if is_number else _encode(value)},"
    except (ValueError, RuntimeError):  # It contains itself, or another thread is changing it.
        return f"{quote(key)}:{quote(_plain(value))},"


@functools.lru_cache(4096)
def _origin(logger: str, file: str, line: int, function: str, level: int, stream: str) -> str:
    """The end of a record's JSON, which is the same each time that one line of code logs."""
    fields = {names.LOGGER: logger, names.CODE_FILE: file, names.CODE_LINE: line}
    members = _encode(fields | {names.CODE_FUNCTION: function})[1:]
    return f'{members},"level":{int(level or 0)},"stream":"{stream}"}}'


def _fields(record: logging.LogRecord, text: str) -> str:
    fields, own = "", record.__dict__
    for key in [*own][_STANDARD_COUNT:]:
        if key not in _FORMATTERS_FIELDS and type(key) is str:
            fields += _field(key, own[key])
    if record.exc_info and isinstance(record.exc_info, tuple) and record.exc_info[0]:
        fields += _field(names.EXCEPTION_TYPE, record.exc_info[0].__name__)
        if record.exc_text and record.exc_text in text:
            fields += _field(names.EXCEPTION_MESSAGE, _message_of(record.exc_info[1]))
            fields += _field(names.STACKTRACE, record.exc_text)
    return fields


def _message_of(error: object) -> str:
    try:
        return str(error)
    except Exception:
        return ""


def _current_span() -> str:
    """As JSON. The supervisor gives a record that has no span the span of its worker."""
    if pipeline := runtime.started():
        return _encode(pipeline.tracer.current()) if pipeline.current_context() else "null"
    # Without that module there is no span, and importing it would slow every start.
    current = getattr(sys.modules.get("opentelemetry.trace"), "get_current_span", None)
    span = current and current().get_span_context()
    if not (span and span.is_valid):
        return "null"
    return _encode((span.trace_id, span.span_id, span.trace_flags.sampled))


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
        self._file: str | None = None
        """The latest path that was found to be a plain file, which need not be checked again."""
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
        """Send a `messages.LogRecord`. Its JSON is joined from cached pieces, because encoding
        each record whole would double what logging costs the job.
        """
        channel, latest = self.channel, self._latest
        if not (channel and type(text) is str and isinstance(record, logging.LogRecord)):
            return
        printed = stream = fields = ""
        if type(handler) is not logging.FileHandler or handler.baseFilename is not self._file:
            if (route := _route(handler)) == "file":
                self._file = getattr(handler, "baseFilename", None)
            elif route == "indirect" or len(text) > MAX_TEXT:
                return  # The supervisor cuts a long line, and could not match it with its record.
            else:
                printed, stream = f'"text":{quote(text)},', route
        created = record.created
        if latest.seen == (identity := (id(record), created)):
            if printed and latest.unsent != identity:
                channel.records.write(f"{{{printed[:-1]}}}", _MAX_UNREAD)
            return
        latest.seen, own = identity, record.__dict__
        if not (isinstance(message := own.get("message"), str) and message in text):
            message = text  # The formatter may be hiding a secret, so only its text is sent.
        elif record.exc_info or len(own) > _STANDARD_COUNT + 1 + ("asctime" in own):
            fields = _fields(record, text)
        origin = _origin(
            record.name, record.pathname, record.lineno, record.funcName, record.levelno, stream
        )
        line = (
            f'{{{printed}"time":{int(created * 1e9)},"span":{_current_span()},'
            f'"message":{quote(message)},"fields":{{{fields}{origin}'
        )
        if not channel.records.write(line, _MAX_UNREAD_PRINTED if printed else _MAX_UNREAD):
            latest.unsent = identity
            count_dropped("logs", "queue_full", int(not printed))

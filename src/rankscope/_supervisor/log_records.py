"""Python's log records, as workers send them, into OpenTelemetry's."""

import json
import os
import select
import threading
import time
from collections.abc import Callable

from rankscope._base import names
from rankscope._base.errors import Guard
from rankscope._base.records import DEBUG, ERROR, FATAL, INFO, WARN, Log, SpanRef
from rankscope._base.status import LogRecord
from rankscope._base.threads import start_thread
from rankscope._supervisor.output import Source
from rankscope._telemetry import runtime

_BATCH_S = 0.02
_READ_BYTES = 2**20
_SEVERITIES = ((50, FATAL), (40, ERROR), (30, WARN), (20, INFO))


def _export(record: LogRecord, source: Source) -> None:
    if not (pipeline := runtime.current()):
        return
    if text := record.get("text"):
        source.echoes.expect(text, pipeline.masker)
    if "message" not in record:
        return
    own = source.attributes | ({names.IOSTREAM: record["stream"]} if record["stream"] else {})
    severity = next((ours for least, ours in _SEVERITIES if record["level"] >= least), DEBUG)
    span = SpanRef(*record["span"]) if record["span"] else source.span or pipeline.tracer.current()
    clean = pipeline.cleaner
    attributes = clean.attributes(
        own | record["fields"] | own
    )  # Ours come first, and cannot be replaced.
    pipeline.send_log(
        Log(record["time"], severity, clean.text(record["message"]), attributes, "", span)
    )


class LogRecords:
    """A worker sends a record before it prints it, so `read` has it by the time the line comes."""

    def __init__(self, learn_secrets: Callable[[], None]) -> None:
        self.must_wait: Callable[[], bool] = bool
        """As lines do. If a pipe fills meanwhile, the printed lines serve."""
        self._learn_secrets = learn_secrets
        self._pipes: dict[int, Source] = {}
        self._partial: dict[int, bytes] = {}
        self._poller: select.epoll | None = None
        self._lock = threading.Lock()

    def add(self, descriptor: int, source: Source) -> None:
        os.set_blocking(descriptor, False)
        os.set_inheritable(descriptor, False)
        self._pipes[descriptor] = source
        if self._poller is None:
            poller = self._poller = select.epoll()
            start_thread("records", lambda: self._run(poller))
        self._poller.register(descriptor, select.EPOLLIN)

    def _run(self, poller: select.epoll) -> None:
        with poller:
            while self._poller is poller:
                with Guard("reading the workers' log records"):
                    if poller.poll(1.0) and not self.must_wait():
                        self.read()
                time.sleep(_BATCH_S)

    def read(self) -> None:
        with self._lock:
            for descriptor, _ in self._poller.poll(0) if self._poller else ():
                self._read_one(descriptor)

    def _read_one(self, descriptor: int) -> None:
        source, data = self._pipes[descriptor], os.read(descriptor, _READ_BYTES)
        *whole, rest = (self._partial.pop(descriptor, b"") + data).split(b"\n")
        if data:
            self._partial[descriptor] = rest
        else:
            self._drop(descriptor)
        self._learn_secrets()
        for line in filter(None, whole):
            try:
                record = json.loads(line)
            except ValueError:  # Cut short by a full pipe, and so left to its printed line.
                continue
            with Guard("exporting a log record"):
                _export(record, source)

    def _drop(self, descriptor: int) -> None:
        assert self._poller
        self._poller.unregister(descriptor)  # The worker has it open too, so closing would not.
        del self._pipes[descriptor]
        os.close(descriptor)

    def close(self) -> None:
        self.read()
        with self._lock:
            for descriptor in list(self._pipes):
                self._drop(descriptor)
            self._poller = None

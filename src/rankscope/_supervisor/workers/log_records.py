"""Python's log records, as workers send them, into OpenTelemetry's."""

import threading
import time
from collections.abc import Callable

from rankscope._base import names
from rankscope._base.errors import Guard
from rankscope._base.masking.scanning.blocks import Blocks
from rankscope._base.records import DEBUG, ERROR, FATAL, INFO, WARN, Attributes, Log, SpanRef
from rankscope._base.system.spool import SpoolReader
from rankscope._base.system.threads import start_thread
from rankscope._model import codec
from rankscope._model.messages import LogRecord
from rankscope._supervisor.workers.printed import OutputSource
from rankscope._telemetry import runtime
from rankscope._telemetry.pipeline import Pipeline

_INTERVAL_S = 0.4
_SEVERITIES = ((50, FATAL), (40, ERROR), (30, WARN), (20, INFO))


class _Sender:
    """One process that sends records, with its forks."""

    def __init__(self, descriptor: int, source: OutputSource) -> None:
        self.spool, self._source = SpoolReader(descriptor), source
        self._blocks = Blocks()  # A key or a config may be logged one line at a time.

    def export(self, lines: list[bytes], pipeline: Pipeline) -> None:
        logs: list[Log] = []
        cleaned: dict[str, Attributes] = {}
        for line in lines:
            try:
                record = codec.from_json(LogRecord, line)
            except ValueError:  # It was cut short. Its printed line is exported instead.
                continue
            with Guard("exporting a log record"):
                if text := record.text:
                    self._source.echoes.expect(text, pipeline.masker)
                if record.message is not None:
                    logs.append(self._log(record, pipeline, cleaned))
        pipeline.send_logs(logs)

    def _log(self, record: LogRecord, pipeline: Pipeline, cleaned: dict[str, Attributes]) -> Log:
        """`cleaned` caches the batch's attributes, as one line of code logs the same each time."""
        source, stream, fields = self._source, record.stream, record.fields
        if (key := f"{stream}{fields}") not in cleaned:
            own = source.attributes | ({names.IOSTREAM: stream} if stream else {})
            # Ours come first, and cannot be replaced.
            cleaned[key] = pipeline.cleaner.attributes(own | fields | own)
        severity = next((ours for least, ours in _SEVERITIES if record.level >= least), DEBUG)
        span = SpanRef(*ids) if (ids := record.span) and ids[1] else source.span
        message = pipeline.masker.mask_blocks(record.message or "", self._blocks)
        body = pipeline.cleaner.text(message)
        return Log(record.time, severity, body, cleaned[key], "", span or pipeline.tracer.current())


class LogRecords:
    """A worker sends a record before it prints it, so `read` has it by the time the line comes."""

    def __init__(self, learn_secrets: Callable[[], None]) -> None:
        self.must_wait: Callable[[], bool] = bool
        """True while the exporter is behind. Records then wait in the spools."""
        self._learn_secrets = learn_secrets
        self._senders: list[_Sender] = []
        self._is_running = False
        self._lock = threading.Lock()

    def add(self, descriptor: int, source: OutputSource) -> None:
        self._senders.append(_Sender(descriptor, source))
        if not self._is_running:
            self._is_running = True
            start_thread("records", self._run)

    def _run(self) -> None:
        while self._is_running:
            time.sleep(_INTERVAL_S)
            with Guard("reading the workers' log records"), self._lock:
                if not self.must_wait():
                    self._read([each for each in self._senders if not each.spool.has_writers()])

    def read(self) -> None:
        with self._lock:
            self._read([])

    def _read(self, ended: list[_Sender]) -> None:
        for sender in list(self._senders):
            for lines in sender.spool.batches():
                self._learn_secrets()
                if pipeline := runtime.current():
                    sender.export(lines, pipeline)
        for sender in ended:
            self._senders.remove(sender)
            sender.spool.close()

    def close(self) -> None:
        with self._lock:
            self._read(list(self._senders))
            self._is_running = False

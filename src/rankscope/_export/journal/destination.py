"""The journal as a destination. The caller's thread writes it, and another thread ships it."""

import os
import shlex
import threading
from collections import deque
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import TYPE_CHECKING, Any, NamedTuple

from rankscope._base import names
from rankscope._base.errors import (
    Guard,
    contain,
    count_dropped,
    describe,
    reraise_signal,
    warn_once,
)
from rankscope._base.job.identity import Identity, assignment, is_fork, process_kind
from rankscope._base.records import ERROR, Encoded, Lines, Log, Snapshot, Span, count_items, take
from rankscope._base.settings import Settings
from rankscope._base.system import forks
from rankscope._base.system.threads import Condition
from rankscope._export.destination import Destination
from rankscope._export.journal.layout import Category, writer_alive
from rankscope._export.journal.writer import Writer
from rankscope._export.otlp.encoding import Encoder, no_pause
from rankscope._export.otlp.targets import collector_id, otlp_targets

if TYPE_CHECKING:
    from rankscope._export.journal.shipper import ShipperThread
    from rankscope._export.otlp.destination import Otlp

_MAX_UNWRITTEN_BYTES = 16 * 2**20
_MAX_UNWRITTEN_LIFECYCLE = 1_000


class _Unwritten(NamedTuple):
    """An encoded request that could not be written, and waits in memory."""

    category: Category
    payload: bytes
    items: int
    time_ns: int | None
    exported: bool = False


def _choose_directory(settings: Settings) -> tuple[str, bool]:
    """Return the directory to write in, and whether this process ships it to the collector."""
    directory, collector, assigned = settings.directory, collector_id(settings), assignment()
    assert directory
    if not (assigned and collector and directory == assigned.directory):
        return directory, bool(collector)
    if collector == assigned.collector_id:
        return directory, False
    # This worker has its own collector. It needs its own directory, because the agent ships the
    # shared one to the job's collector.
    return os.path.join(directory, f"collector-{collector}"), True


def _select_lines(lines: Lines, errors: bool) -> Lines:
    """Return only the error lines, or only the others."""
    rows = [row for row in zip(*lines[:3], strict=True) if (row[1] >= ERROR) == errors]
    times, severities, bodies = zip(*rows, strict=True) if rows else ((), (), ())
    return Lines(times, severities, bodies, lines.attributes, lines.span)


class Journal(Destination):
    """A request that cannot be written waits in memory. If a retry fails, it is sent directly."""

    wants_interim_metrics = True

    def __init__(self, settings: Settings, identity: Identity) -> None:
        directory, ships = _choose_directory(settings)
        writer = self._writer = Writer(directory, settings.directory_max_bytes)
        self._settings, self._identity = settings, identity
        self._encoder = Encoder(identity)
        # Values are written every second, and the resource would be most of each frame.
        self._values_encoder = Encoder(Identity({}))
        self._direct: Otlp | None = None
        self._failing = self._has_gaps = self._released = False
        self._unwritten: deque[_Unwritten] = deque()
        self._unwritten_bytes = 0
        # Lifecycle events hold the verdict, so they are kept until exit, when the writer frees the
        # disk space that it has reserved.
        self._lifecycle: deque[_Unwritten] = deque()
        self._retrying = threading.Lock()
        self._shipper: ShipperThread | None = None
        try:
            writer.open(with_reserve=process_kind() == "agent")
        except OSError as error:
            self._note_failure(error)
        self._targets = otlp_targets(settings) if ships else None
        if not (settings.ships_later and process_kind() == "agent"):
            self._start_shipping()

    def _start_shipping(self) -> None:
        if self._targets is None or self._released:
            return
        with Guard("starting to ship the journal"), forks.importing:
            from rankscope._export.journal.shipper import Shipper, ShipperThread

            if self._targets is not None:
                # A fork ships only its own files, because listing the directory would slow its
                # exit.
                own = self._writer.streams if is_fork() else None
                shipper = Shipper(self._writer.directory, self._targets, None, self._ships_for, own)
                self._shipper = ShipperThread(shipper)
                self._targets = None

    def _ships_for(self, writer: str) -> bool:
        """The agent ships every writer's files. Others ship their own, and dead writers'."""
        if writer == self._writer.name or process_kind() == "agent":
            return True
        return not writer_alive(self._writer.directory, writer)

    def send_log(self, item: Log | Lines) -> None:
        if isinstance(item, Lines):
            self._write_lines(item)
            return
        if item.event_name.startswith(names.LIFECYCLE_PREFIX):
            category = Category.LIFECYCLE
        else:
            category = Category.ERRORS if item.severity >= ERROR else Category.EVENTS
        self._write(category, [item])

    def send_logs(self, logs: Sequence[Log]) -> None:
        for is_error, batch in groupby(logs, lambda log: log.severity >= ERROR):
            self._write(Category.ERRORS if is_error else Category.EVENTS, list(batch))

    def _write_lines(self, lines: Lines) -> None:
        if max(lines.severities) >= ERROR:
            self._write(Category.ERRORS, [_select_lines(lines, errors=True)])
            lines = _select_lines(lines, errors=False)
        self._write(Category.LINES, [lines])

    def send_spans(self, spans: Sequence[Span]) -> None:
        self._write(Category.PHASES if spans[0].lifecycle else Category.SPANS, spans)

    def send_metrics(self, snapshot: Snapshot, interim: bool, pace: Callable[[], None]) -> None:
        self._write(Category.INTERIM if interim else Category.METRICS, [snapshot], pace)

    def send_values(self, snapshot: Snapshot) -> None:
        self._write(Category.VALUES, [snapshot])

    def _write(
        self, category: Category, batch: Sequence[Any], pace: Callable[[], None] = no_pause
    ) -> None:
        encoder = self._values_encoder if category is Category.VALUES else self._encoder
        try:
            requests = encoder.encode(category.signal, batch, pace)
        except Exception as error:
            contain("encoding for the journal", error)
            count_dropped(category.signal, "journal_failed", sum(map(count_items, batch)))
            return
        # All frames of one snapshot get its time, which is how a reader groups them.
        time_ns = batch[0].time_ns if category.signal == "metrics" else None
        for payload, items in requests:
            self._append(category, payload, items, time_ns)

    def _append(self, category: Category, payload: bytes, items: int, time_ns: int | None) -> None:
        """Write an encoded request, or keep it in memory if writing fails."""
        if not self._failing:
            try:
                self._writer.append(category, payload, items, time_ns)
                return
            except OSError as error:
                reraise_signal(error)
                self._note_failure(error)
        self._keep(_Unwritten(category, payload, items, time_ns))

    # When writing fails

    def _note_failure(self, error: OSError) -> None:
        self._failing = True
        self._writer.mark_incomplete(True)
        exports = "otlp" in self._settings.destinations
        meanwhile = ", and exporting directly meanwhile" if exports else ""
        problem = f"cannot write the journal in {self._writer.directory} ({describe(error)})"
        warn_once(f"{problem}; retrying{meanwhile}", key="journal")

    def _keep(self, frame: _Unwritten) -> None:
        if frame.category is Category.LIFECYCLE:
            self._lifecycle.append(frame)
            self._give_up(take(self._lifecycle, len(self._lifecycle) - _MAX_UNWRITTEN_LIFECYCLE))
        elif frame.category is not Category.INTERIM:
            self._unwritten.append(frame)
            self._unwritten_bytes += len(frame.payload)
            while self._unwritten_bytes > _MAX_UNWRITTEN_BYTES and (oldest := self._take(1)):
                self._give_up(oldest)

    def _take(self, most: int) -> list[_Unwritten]:
        frames: list[_Unwritten] = take(self._unwritten, most)
        self._unwritten_bytes -= sum(len(frame.payload) for frame in frames)
        return frames

    def _give_up(self, frames: Sequence[_Unwritten]) -> None:
        for frame in frames:
            self._has_gaps = True
            if not (frame.exported or self._export_directly(frame)):
                count_dropped(frame.category.signal, "journal_failed", frame.items)

    def _export_directly(self, frame: _Unwritten) -> bool:
        if frame.category is Category.VALUES:
            return False
        if self._direct is None and "otlp" in self._settings.destinations:
            with Guard("exporting directly"), forks.importing:
                from rankscope._export.otlp.destination import Otlp

                self._direct = Otlp(self._settings, self._identity)
        if self._direct:
            self._direct.send_encoded(frame.category.signal, Encoded(frame.payload, frame.items))
        return self._direct is not None

    def _retry(self) -> None:
        if self._released or not self._retrying.acquire(blocking=False):
            return
        try:
            self._write_unwritten()
            self._failing = False
            # Another thread may have added more before `_failing` was cleared.
            self._write_unwritten()
            self._writer.mark_incomplete(self._has_gaps)
        except OSError as error:
            reraise_signal(error)
            self._note_failure(error)
            if "otlp" in self._settings.destinations:
                self._give_up(self._take(len(self._unwritten)))
                for frame in take(self._lifecycle, len(self._lifecycle)):
                    exported = frame.exported or self._export_directly(frame)
                    self._lifecycle.append(frame._replace(exported=exported))
        finally:
            self._retrying.release()

    def _write_unwritten(self) -> None:
        for category, payload, items in self._writer.reopen(self._shipped_to):
            self._keep(_Unwritten(category, payload, items, None))
        while self._lifecycle:
            self._writer.append(*self._lifecycle[0][:4])
            self._lifecycle.popleft()
        while frames := self._take(1):
            try:
                self._writer.append(*frames[0][:4])
            except OSError:
                self._unwritten.appendleft(frames[0])
                self._unwritten_bytes += len(frames[0].payload)
                raise

    def _shipped_to(self, path: str) -> int:
        return self._shipper.shipper.acknowledged.get(path, 0) if self._shipper else 0

    def tick(self) -> None:
        self._start_shipping()
        try:
            self._writer.maintain()
        except OSError as error:
            self._note_failure(error)
        if self._failing or self._unwritten or self._lifecycle:
            self._retry()

    # Flushing and ending

    @property
    def progress(self) -> int:
        shipped = self._shipper.shipper.sent if self._shipper else 0
        return shipped + (self._direct.progress if self._direct else 0)

    def congested(self) -> bool:
        return self._direct is not None and self._direct.congested()

    def drain(self) -> Condition:
        self._start_shipping()
        if self._failing:
            self._retry()
        waits = [part.drain() for part in (self._shipper, self._direct) if part]
        return lambda: all(done() for done in waits)

    def stuck(self) -> bool:
        return bool(self._unwritten) or (self._shipper is not None and self._shipper.stuck)

    def abandon(self) -> None:
        self._writer.release_reserve()
        if self._failing:
            self._retry()
        self._give_up(
            self._take(len(self._unwritten)) + take(self._lifecycle, len(self._lifecycle))
        )
        if self._direct:
            self._direct.abandon()

    def leftovers(self) -> str | None:
        if not (self._shipper and self._shipper.behind and os.path.isdir(self._writer.directory)):
            return None
        folder = shlex.quote(self._writer.directory)
        return f"some telemetry is still unsent; send it with: rankscope replay {folder}"

    def close(self) -> None:
        self._released = True
        for part in (self._shipper, self._direct, self._writer):
            if part:
                part.close()

    def release_after_fork(self) -> None:
        self._failing = self._released = True
        self._writer.release_after_fork()
        if self._shipper:
            self._shipper.shipper.close_cursor()

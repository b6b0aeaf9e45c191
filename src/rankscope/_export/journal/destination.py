"""The journal as a destination: written on the caller's thread, shipped on another."""

import os
import shlex
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from rankscope._base import forks, names
from rankscope._base import identity as who
from rankscope._base.errors import (
    Guard,
    contain,
    count_dropped,
    describe,
    reraise_signal,
    warn_once,
)
from rankscope._base.records import ERROR, Encoded, Lines, Log, Snapshot, Span, count_items
from rankscope._base.settings import Settings, otlp_targets
from rankscope._base.threads import Condition
from rankscope._export.destination import Destination
from rankscope._export.journal.layout import Category, writer_alive
from rankscope._export.journal.writer import Writer
from rankscope._export.otlp.encoding import Encoder, no_pause

if TYPE_CHECKING:
    from rankscope._export.otlp.destination import Otlp


def _warn_unusable(settings: Settings, error: OSError) -> None:
    instead = "exporting directly" if settings.destinations else "telemetry is being dropped"
    problem = f"cannot write the journal in {settings.directory} ({describe(error)}); {instead}"
    warn_once(problem, key="journal")


def open_journal(settings: Settings, identity: who.Identity) -> "Journal | None":
    assert settings.directory
    try:
        writer = Writer(settings.directory, settings.directory_max_bytes)
    except OSError as error:
        _warn_unusable(settings, error)
        return None
    return Journal(writer, settings, identity)


def _shipped_by_agent(settings: Settings) -> bool:
    assigned = who.assignment()
    same_place = settings.directory == os.environ.get("RANKSCOPE_DIR")
    return bool(assigned and assigned.agent_ships and same_place)


def _pick(lines: Lines, errors: bool) -> Lines:
    rows = [row for row in zip(*lines[:3], strict=True) if (row[1] >= ERROR) == errors]
    times, severities, bodies = zip(*rows, strict=True) if rows else ((), (), ())
    return Lines(times, severities, bodies, lines.attributes, lines.span)


class Journal(Destination):
    wants_interim_metrics = True

    def __init__(self, writer: Writer, settings: Settings, identity: who.Identity) -> None:
        self._writer = writer
        self._settings = settings
        self._identity = identity
        self._encoder = Encoder(identity)
        self._instead: Otlp | None = None
        self._broken = False
        self._shipper = None
        if "otlp" in settings.destinations and not _shipped_by_agent(settings):
            from rankscope._export.journal.shipper import Shipper, ShipperThread

            if targets := otlp_targets(settings):
                shipper = Shipper(writer.directory, targets, serves=self._ships_for)
                self._shipper = ShipperThread(shipper)

    def _ships_for(self, writer: str) -> bool:
        """Exit waits for all of this, so a short-lived fork takes on nobody else's backlog."""
        if writer == self._writer.name or who.process_kind() == "agent":
            return True
        return not who.is_fork() and not writer_alive(self._writer.directory, writer)

    def send_log(self, item: Log | Lines) -> None:
        if isinstance(item, Lines):
            self._write_lines(item)
            return
        if item.event_name.startswith(names.LIFECYCLE_PREFIX):
            category = Category.LIFECYCLE
        else:
            category = Category.ERRORS if item.severity >= ERROR else Category.EVENTS
        if not self._broken:
            try:
                self._writer.append(category, self._encoder.encode_log(item), 1)
                return
            except Exception as error:
                self._note_failure(error)
        self._divert(category, [item])

    def _write_lines(self, lines: Lines) -> None:
        if max(lines.severities) >= ERROR:
            self._write(Category.ERRORS, [_pick(lines, errors=True)])
            lines = _pick(lines, errors=False)
        self._write(Category.LINES, [lines])

    def send_spans(self, spans: Sequence[Span]) -> None:
        self._write(Category.PHASES if spans[0].lifecycle else Category.SPANS, spans)

    def send_metrics(self, snapshot: Snapshot, interim: bool, pace: Callable[[], None]) -> None:
        self._write(Category.INTERIM if interim else Category.METRICS, [snapshot], pace)

    def _write(
        self, category: Category, batch: Sequence[Any], pace: Callable[[], None] = no_pause
    ) -> None:
        if not self._broken:
            try:
                # The frames of one snapshot share its time, which is how a reader joins them.
                time_ns = batch[0].time_ns if category.signal == "metrics" else None
                for payload, count in self._encoder.encode(category.signal, batch, pace):
                    self._writer.append(category, payload, count, time_ns)
                return
            except Exception as error:
                self._note_failure(error)
        self._divert(category, batch)

    def _note_failure(self, error: Exception) -> None:
        if isinstance(error, OSError):
            reraise_signal(error)
            self._break(error)
        else:
            contain("writing the journal", error)

    def _divert(self, category: Category, batch: Sequence[Any]) -> None:
        if category is Category.INTERIM:
            return
        if self._instead is None:
            count_dropped(category.signal, "journal_failed", sum(map(count_items, batch)))
        elif category.signal == "logs":
            self._instead.send_log(batch[0])
        elif category.signal == "traces":
            self._instead.send_spans(batch)
        else:
            self._instead.send_metrics(batch[0], False, no_pause)

    def _break(self, error: OSError) -> None:
        _warn_unusable(self._settings, error)
        if "otlp" in self._settings.destinations and self._instead is None:
            with Guard("exporting directly"), forks.importing:
                from rankscope._export.otlp.destination import Otlp

                self._instead = Otlp(self._settings, self._identity)
        was_broken, self._broken = self._broken, True
        if not was_broken:
            with Guard("reading back a deleted journal"):
                self._resend_deleted()

    def tick(self) -> None:
        if self._broken:
            return
        try:
            self._writer.maintain()
        except OSError as error:
            self._break(error)

    def _resend_deleted(self) -> None:
        """A deleted directory takes unsent frames with it, but the open files still have them."""
        self._writer.count_deleted(self._shipped_to)
        for signal, payload, count in self._writer.orphaned_frames(self._shipped_to):
            if self._instead:
                self._instead.send_encoded(signal, Encoded(payload, count))
            else:
                count_dropped(signal, "journal_failed", count)

    def _shipped_to(self, path: str) -> int:
        return self._shipper.shipper.acknowledged.get(path, 0) if self._shipper else 0

    @property
    def progress(self) -> int:
        shipped = self._shipper.shipper.sent if self._shipper else 0
        return shipped + (self._instead.progress if self._instead else 0)

    def congested(self) -> bool:
        return self._instead is not None and self._instead.congested()

    def drain(self) -> Condition:
        waits = [part.drain() for part in (self._shipper, self._instead) if part]
        return lambda: all(done() for done in waits)

    def stuck(self) -> bool:
        return self._shipper is not None and self._shipper.stuck

    def abandon(self) -> None:
        if self._instead:
            self._instead.abandon()

    def leftovers(self) -> str | None:
        if not (self._shipper and self._shipper.behind and os.path.isdir(self._writer.directory)):
            return None
        folder = shlex.quote(self._writer.directory)
        return f"some telemetry is still unsent; send it with: rankscope replay {folder}"

    def close(self) -> None:
        for part in (self._shipper, self._instead, self._writer):
            if part:
                part.close()

    def release_after_fork(self) -> None:
        self._broken = True
        self._writer.release_after_fork()
        if self._shipper:
            self._shipper.shipper.close_cursor()

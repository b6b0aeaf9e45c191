"""Passing log records and spans to their destinations."""

from collections.abc import Sequence

from rankscope._base.job.identity import Identity
from rankscope._base.masking.masker import QUICK_S, Masker
from rankscope._base.records import Lines, Log, Span
from rankscope._base.settings import Settings
from rankscope._base.system import forks
from rankscope._export.destination import Destination
from rankscope._export.destinations import open_destination, open_destinations
from rankscope._telemetry.slow_patterns import MaskingQueue, mask_log


class Router:
    """Once a secret pattern has proved slow, records go through a `MaskingQueue` first."""

    def __init__(
        self, settings: Settings, identity: Identity, masker: Masker, only: Destination | None
    ) -> None:
        self._settings, self._identity, self._masker, self._only = settings, identity, masker, only
        self._by_name = {"": only} if only else open_destinations(settings, identity)
        self.defaults = tuple(self._by_name.values())
        """The configured destinations, which get every record that does not name its own."""
        self.masking_queues: list[MaskingQueue] = []

    def send_log(self, item: Log | Lines, destination: str | None = None) -> None:
        if destination is not None:
            masked = mask_log(self._masker, item, QUICK_S) if self._masker.deferring else item
            self._open(destination).send_log(masked)
        elif self._masker.deferring:
            self._masking_queue().send_log(item)
        else:
            self._export_log(item)

    def send_logs(self, logs: Sequence[Log]) -> None:
        for target in (self._masking_queue(),) if self._masker.deferring else self.defaults:
            target.send_logs(logs)

    def send_spans(self, spans: Sequence[Span]) -> None:
        if self._masker.deferring:
            self._masking_queue().send_spans(spans)
        else:
            self._export_spans(spans)

    def congested(self) -> bool:
        """Return whether a queue is filling up, so that tailers should leave lines in the files."""
        return any(target.congested() for target in (*self.masking_queues, *self.defaults))

    def opened(self) -> list[Destination]:
        """Return the default destinations, and those that a call has named."""
        return list(self._by_name.values())

    def stages(self) -> list[Destination]:
        """Return everything that can hold records, in the order in which records pass through."""
        return [*self.masking_queues, *self.opened()]

    def _export_log(self, item: Log | Lines) -> None:
        for target in self.defaults:
            target.send_log(item)

    def _export_spans(self, spans: Sequence[Span]) -> None:
        for target in self.defaults if spans else ():
            target.send_spans(spans)

    def _masking_queue(self) -> MaskingQueue:
        # No lock is taken, so two threads may each add a queue. A flush drains both.
        if not self.masking_queues:
            queue = MaskingQueue(self._masker, self._export_log, self._export_spans)
            self.masking_queues.append(queue)
        return self.masking_queues[0]

    def _open(self, name: str) -> Destination:
        if self._only:
            return self._only
        if name not in self._by_name:
            with forks.importing:
                opened = open_destination(name, self._settings, self._identity)
            if self._by_name.setdefault(name, opened) is not opened:  # Another thread was first.
                opened.close()
        return self._by_name[name]

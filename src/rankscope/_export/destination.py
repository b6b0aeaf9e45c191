"""The interface that every destination implements."""

from collections.abc import Callable, Sequence

from rankscope._base.records import Lines, Log, Point, Snapshot, Span
from rankscope._base.system.threads import Condition


class Destination:
    """The `send_` methods run on the job's threads, so they must neither raise nor wait."""

    # Interim metrics are the snapshots taken between two exports, about once a second.
    wants_interim_metrics = wants_values = False

    @property
    def progress(self) -> int:
        """A number that changes whenever something is delivered."""
        return 0

    def observe_values(self, series: Point, values: Sequence[float]) -> None:
        """Receive metric values before they are aggregated. Called only if `wants_values`."""

    def send_log(self, item: Log | Lines) -> None: ...

    def send_logs(self, logs: Sequence[Log]) -> None:
        """Send a batch of log records, none of which is an event."""
        for log in logs:
            self.send_log(log)

    def send_spans(self, spans: Sequence[Span]) -> None: ...

    def send_metrics(self, snapshot: Snapshot, interim: bool, pace: Callable[[], None]) -> None: ...

    def send_values(self, snapshot: Snapshot) -> None:
        """Receive gauges' single values, packed as in `_model.values`."""

    def tick(self) -> None:
        """Do periodic work. The pipeline's thread calls this about once a second."""

    def congested(self) -> bool:
        """Return whether log records arrive faster than they can be delivered."""
        return False

    def drain(self) -> Condition:
        """Deliver without delay. The returned function says whether all earlier items are done."""
        return lambda: True

    def stuck(self) -> bool:
        """Return whether the last drain ended with something undelivered."""
        return False

    def abandon(self) -> None:
        """Count what is still in memory as dropped."""

    def leftovers(self) -> str | None:
        """Return a message for the user at exit, if something is still unsent."""
        return None

    def close(self) -> None: ...

    def release_after_fork(self) -> None:
        """In a forked child, close the files that would keep the parent's locks held."""

"""What a destination is."""

from collections.abc import Callable, Sequence

from rankscope._base.records import Lines, Log, Point, Snapshot, Span
from rankscope._base.system.threads import Condition


class Destination:
    """The `send_` methods run on the job's threads, so they neither raise nor wait."""

    wants_interim_metrics = wants_values = False

    @property
    def progress(self) -> int:
        """A number that changes whenever something is delivered."""
        return 0

    def observe_values(self, series: Point, values: Sequence[float]) -> None:
        """Given metric values before they are aggregated, if `wants_values`."""

    def send_log(self, item: Log | Lines) -> None: ...

    def send_logs(self, logs: Sequence[Log]) -> None:
        """Many records that are no events."""
        for log in logs:
            self.send_log(log)

    def send_spans(self, spans: Sequence[Span]) -> None: ...

    def send_metrics(self, snapshot: Snapshot, interim: bool, pace: Callable[[], None]) -> None: ...

    def tick(self) -> None:
        """Called about once a second on the pipeline's thread."""

    def congested(self) -> bool:
        return False

    def drain(self) -> Condition:
        """Hurry. The result turns true once all that was sent before now has been dealt with."""
        return lambda: True

    def stuck(self) -> bool:
        """Whether the last drain ended with something kept back."""
        return False

    def abandon(self) -> None:
        """Count what is still in memory as dropped."""

    def leftovers(self) -> str | None:
        """What the user should be told at exit."""
        return None

    def close(self) -> None: ...

    def release_after_fork(self) -> None:
        """In a child: let go of whatever would keep the parent's locks held."""

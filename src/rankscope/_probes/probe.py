"""What a probe is."""

from typing import Any, Literal, NamedTuple


class Moment(NamedTuple):
    idle_s: float
    """How long the worker has made no progress."""
    requested: bool = False
    """The supervisor has found its stall abnormal."""
    failing: bool = False
    ending: bool = False

    @property
    def in_detail(self) -> bool:
        """Whether a read may cost the worker time."""
        return self.requested or self.failing


class Probe:
    """Its methods run on the monitor's thread. One that raises is reported, and called again."""

    name = ""
    """The key of its part in the worker's status."""
    counts: Literal["training", "activity", "work", ""] = ""
    """What `progress` counts.

    Only training shows that a rank which waits for others has moved. Work alone does not show
    that this is a job whose silence means a hang.
    """

    def progress(self) -> int:
        """A number that changes whenever the worker moves."""
        return 0

    def sample(self) -> None:
        """Called at random moments, 2 to 100 times a second."""

    def read(self, moment: Moment) -> Any:
        """Its part, as plain JSON data, or None. Called twice a second."""
        return None

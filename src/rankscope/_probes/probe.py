"""What a probe is."""

from typing import Any, Literal, NamedTuple


class Moment(NamedTuple):
    idle_s: float
    """How long the worker has made no progress."""
    in_detail: bool = False
    """It has stalled for long enough, or is failing, so costly reads are worth their while."""
    ending: bool = False
    requested: bool = False
    """The stall is known to be abnormal, so even a read that the job can notice is in order."""


class Probe:
    """Its methods run on the monitor's thread. One that raises is reported, and called again."""

    name = ""
    """The key of its part in the worker's status."""
    counts: Literal["training", "activity", "start-up", ""] = ""
    """What `progress` counts. Only training shows that a rank which waits for others has moved."""

    def progress(self) -> int:
        """A number that changes whenever the worker moves."""
        return 0

    def sample(self) -> None:
        """Called at random moments, 2 to 100 times a second."""

    def read(self, moment: Moment) -> Any:
        """Its part, as plain JSON data, or None. Called twice a second."""
        return None

"""The base class of the probes, each of which measures one thing inside a worker."""

from typing import Literal, NamedTuple

from rankscope._model.parts import Part


class Moment(NamedTuple):
    """How the worker stands when a probe is read."""

    idle_s: float
    """How long the worker has made no progress."""
    requested: bool = False
    """The supervisor has found this stall abnormal, and asked for a dump."""
    failing: bool = False
    """An error or a signal is ending the worker."""
    ending: bool = False
    """The worker's code has returned or raised."""

    @property
    def in_detail(self) -> bool:
        """Whether a read may cost the worker time."""
        return self.requested or self.failing


class Probe:
    """Its methods run on the monitor's thread. One that raises is reported, and called again."""

    name = ""
    """As RANKSCOPE_DISABLE and messages call it."""
    counts: Literal["training", "activity", "work", ""] = ""
    """What `progress` counts.

    `training` always counts as progress. The other two do not while the rank waits for a peer,
    since a background thread may cause them. `work` alone does not turn hang detection on.
    """

    def progress(self) -> int:
        """A number that changes whenever the worker moves."""
        return 0

    def sample(self) -> None:
        """Called at random moments, 2 to 100 times a second."""

    def read(self, moment: Moment) -> Part | None:
        """Called twice a second. Detectors get the result from `rank.part`."""
        return None

"""Which lines of the job's own code its steps are spent in, from samples of the stack."""

from typing import Literal, NamedTuple

from rankscope._model.codec import Struct
from rankscope._model.parts import Part

Activity = Literal["work", "peers", "device"]
"""`peers` and `device` are waits, for other ranks and for the GPU."""


class CodeLine(NamedTuple):
    function: str
    """With its class, from Python 3.11."""
    file: str
    line: int
    """0 in a library, whose lines are not told apart."""


LEFT_OUT = CodeLine("...", "", 0)
"""Stands for frames that were dropped to bound a profile's size."""


class SampledStack(NamedTuple):
    frames: tuple[CodeLine, ...]
    """Outermost first: the job's own frames, and then one or two of the library that they call."""
    phase: str
    activity: Activity


class StackTime(NamedTuple):
    frames: list[int]
    """Indexes into the profile's `frames`."""
    phase: str
    activity: Activity
    seconds: float


class StackProfile(Struct):
    """All of a process's steps so far. It is recorded as an event."""

    samples: int
    """Samples differ in weight. So many of equal weight would be as precise."""
    frames: list[CodeLine]
    stacks: list[StackTime]


def describe_line(function: object, file: object, line: object) -> str:
    return f"{file}:{line}" + ("" if function == "<module>" else f" in {function}")


class Hotspot(Struct):
    """One function of the job's, in one phase. Code outside any function is listed by line."""

    function: str
    file: str
    line: int
    """The function's costliest line."""
    share: float
    """Of the step, with the libraries that it calls, and without the job's other functions."""
    phase: str
    qualified_name: str = ""
    """Set if it differs from `function`, as a method's does."""
    calls: str = ""
    """The library function that takes most of that share, if one does."""

    @property
    def name(self) -> str:
        return self.qualified_name or self.function

    @property
    def place(self) -> str:
        return describe_line(self.name, self.file, self.line)

    @property
    def identity(self) -> tuple[str, str, int]:
        return self.name, self.file, self.line if self.function == "<module>" else 0


class Hotspots(Struct):
    samples: int
    top: list[Hotspot]


class RecentHotspots(Part):
    name = "hotspots"

    now: Hotspots
    before: Hotspots | None = None
    """While the rank's steps are slower than they were: from before that began."""


class WorkerStart(Struct):
    """From a loader's first worker to its rank."""

    began_at: float
    """When the rank began to start the workers, by the host's monotonic clock."""
    took_s: float

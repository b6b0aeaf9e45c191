"""How far a rank has got, and what it is busy with when it takes no steps.

A *count* is how many steps one process has finished, through all of its trials. A step's *number*
is the training's own: it goes on after a resume, and starts again with each trial.
"""

from bisect import bisect_right
from typing import Literal, NamedTuple, get_args

from rankscope._model.codec import Struct
from rankscope._model.parts import Part

Source = Literal["", "fresh", "optimizer", "scheduler", "checkpoint", "trainer", "given"]
"""How a step's number is known, the weakest first. `fresh` is a job that has loaded nothing."""
STRENGTHS = {source: strength for strength, source in enumerate(get_args(Source))}


class StepRange(Struct):
    """Steps of one trial that are numbered in a row. It lasts until the next range begins."""

    first_count: int = 0
    first_step: int = 0
    trial: int = 0
    source: Source = ""
    began_at: float = 0.0


class Numbering(NamedTuple):
    """Gives the number and the trial of each step of one process."""

    ranges: tuple[StepRange, ...] = (StepRange(),)

    def range_of(self, count: int) -> StepRange:
        later = bisect_right(self.ranges, count, key=lambda each: each.first_count)
        return self.ranges[later - 1] if later else StepRange()

    def number(self, count: int) -> int:
        found = self.range_of(count)
        return found.first_step + count - found.first_count

    def trial_of(self, count: int) -> int:
        return self.range_of(count).trial

    def trial_at(self, time: float) -> int:
        later = bisect_right(self.ranges, time, key=lambda each: each.began_at)
        return self.ranges[max(later - 1, 0)].trial

    def start_of_trial(self, count: int) -> int:
        """The count since which the trial of this step has run without a break."""
        trial, start = self.trial_of(count), 0
        for each in reversed(self.ranges):
            if each.first_count <= count:
                if each.trial != trial:
                    break
                start = each.first_count
        return start

    @property
    def strength(self) -> int:
        return sum(STRENGTHS[each.source] for each in self.ranges)

    def informed_by(self, peer: "Numbering") -> "Numbering":
        """Take the numbers that a peer knows better, in the ranges that both have."""
        theirs = {(each.first_count, each.trial): each for each in peer.ranges}
        pairs = ((each, theirs.get((each.first_count, each.trial), each)) for each in self.ranges)
        return Numbering(tuple(max(pair, key=lambda r: STRENGTHS[r.source]) for pair in pairs))

    def continued(self, *newer: StepRange) -> "Numbering":
        """With these ranges, in place of those that began at or after the first of them."""
        older = (each for each in self.ranges if each.first_count < newer[0].first_count)
        return Numbering((*older, *newer))


class StepCount(Part):
    name = "steps"

    count: int
    """The optimizer steps that this process has finished."""
    numbering: Numbering = Numbering()
    """Only its latest ranges."""


class Checkpoint(Struct):
    path: str
    count: int
    """The steps that this process had finished when it saved or loaded it."""


class Checkpoints(Part):
    name = "checkpoints"

    latest: list[Checkpoint]
    """Those that still exist, oldest first."""


class Role(Part):
    name = "role"

    role: str


class LongTask(Part):
    """Sent while no probe sees progress. The supervisor checks from outside that it advances."""

    name = "work"

    task: Literal["compiling", "saving"]

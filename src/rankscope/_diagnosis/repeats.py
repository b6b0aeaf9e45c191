"""Which steps were lost, because the job later went back to before them."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rankscope._model.nodes import Training
from rankscope._model.parts.progress import StepRange


class Steps(NamedTuple):
    """A range of steps, and how many it came to hold."""

    range: StepRange
    length: int

    @property
    def end(self) -> int:
        return self.range.first_step + self.length


def steps_of(training: Training) -> Iterator[Steps]:
    ranges = training.numbering.ranges
    ends = [*(each.first_count for each in ranges[1:]), training.steps]
    for each, end in zip(ranges, ends, strict=True):
        if (length := min(end, training.steps) - each.first_count) > 0:
            yield Steps(each, length)


def lost_steps(attempts: Sequence[Training], succeeded: Sequence[bool]) -> list[int]:
    """For each attempt. Steps whose numbers are not known are never taken to be lost."""
    lost, resumed_at = [0] * len(attempts), math.inf
    for index, training in reversed(list(enumerate(attempts))):
        found = list(steps_of(training))
        # A start from the beginning, after a success, is another piece of work. Some count from 1.
        if succeeded[index] and resumed_at <= 1:
            resumed_at = math.inf
        is_known = index == 0 or any(each.range.source for each in found)
        for steps, later in zip(found[::-1], [None, *found[:0:-1]], strict=False):
            if not is_known or (later and later.range.trial != steps.range.trial):
                resumed_at = math.inf
            lost[index] += int(min(max(steps.end - resumed_at, 0), steps.length))
            if steps.range.source:
                resumed_at = min(resumed_at, steps.range.first_step)
    return lost

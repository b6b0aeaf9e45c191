"""Adding up samples, in memory that stays bounded however long the job runs."""

from collections import deque
from collections.abc import Callable

from rankscope._diagnosis.hotspots import own_line, ranked
from rankscope._model.parts.hotspots import (
    LEFT_OUT,
    CodeLine,
    Hotspots,
    SampledStack,
    StackProfile,
    StackTime,
)

_MAX_STACKS, _MAX_EXPORTED = 1024, 200
_LEAST_SHARE, _MAX_LISTED = 0.03, 8
# The recent samples cover about as long as a straggler takes to be noticed.
_RECENT_S, _LEAST_RECENT = 12.0, 48


def _thinned(seconds: dict[SampledStack, float], most: int) -> dict[SampledStack, float]:
    """Rare stacks first lose their callers, which keeps each line's total, and then their line."""
    for kept, keeps_line in ((most // 2, True), (most, False)):
        if len(seconds) <= most:
            break
        ordered = sorted(seconds, key=seconds.__getitem__, reverse=True)
        whole, seconds = seconds, {stack: seconds[stack] for stack in ordered[:kept]}
        for stack in ordered[kept:]:
            own = own_line(stack) if keeps_line else None
            short = stack._replace(frames=(LEFT_OUT, own) if own else (LEFT_OUT,))
            seconds[short] = seconds.get(short, 0.0) + whole[stack]
    return seconds


class StackTotals:
    def __init__(self) -> None:
        self.samples = 0
        self._squares = 0.0
        self.seconds: dict[SampledStack, float] = {}

    def add(self, stack: SampledStack, seconds: float) -> None:
        self.samples += 1
        self._squares += seconds**2
        self.seconds[stack] = self.seconds.get(stack, 0.0) + seconds
        if len(self.seconds) > _MAX_STACKS:
            self.seconds = _thinned(self.seconds, _MAX_STACKS // 2)

    @property
    def effective_samples(self) -> int:
        """How many samples of equal weight would be as precise."""
        return round(sum(self.seconds.values()) ** 2 / self._squares) if self._squares else 0

    def hotspots(self) -> Hotspots:
        return Hotspots(self.effective_samples, ranked(self.seconds, _LEAST_SHARE)[:_MAX_LISTED])

    def profile(self, clean: Callable[[CodeLine], CodeLine]) -> StackProfile:
        indexes: dict[CodeLine, int] = {}

        def index_of(frame: CodeLine) -> int:
            return indexes.setdefault(frame, len(indexes))

        stacks = [
            StackTime(list(map(index_of, frames)), phase, activity, round(spent, 3))
            for (frames, phase, activity), spent in _thinned(self.seconds, _MAX_EXPORTED).items()
        ]
        return StackProfile(self.effective_samples, list(map(clean, indexes)), stacks)


class RecentSamples:
    def __init__(self) -> None:
        self.earlier = StackTotals()
        """The samples that are no longer recent, except those from a time of slower steps."""
        self._samples: deque[tuple[float, SampledStack, float]] = deque()

    def add(self, at: float, stack: SampledStack, seconds: float) -> None:
        self._samples.append((at, stack, seconds))

    def hotspots(self, slow_since: float) -> Hotspots:
        samples = self._samples
        while len(samples) > _LEAST_RECENT and samples[0][0] < samples[-1][0] - _RECENT_S:
            self._retire(slow_since)
        # Once steps have slowed down, older samples would only dilute what has changed.
        while samples and samples[0][0] < slow_since <= samples[-1][0]:
            self._retire(slow_since)
        recent = StackTotals()
        for _, stack, seconds in samples:
            recent.add(stack, seconds)
        return recent.hotspots()

    def _retire(self, slow_since: float) -> None:
        at, stack, seconds = self._samples.popleft()
        if at < slow_since:
            self.earlier.add(stack, seconds)

"""The steps as one clock measures them, either the host's or the device's."""

from collections import deque
from collections.abc import Callable, Iterator

from rankscope._base.records import take
from rankscope._base.system.threads import Pacer
from rankscope._probes.timing import tracker
from rankscope._probes.timing.pace import RecentSteps, SampledTotals
from rankscope._probes.timing.pauses import Pauses
from rankscope._probes.timing.split import StepGroup, StepSplitter

_AT_ONCE = 4096


class StepClock:
    def __init__(
        self,
        queue: deque[float],
        read: Callable[[], SampledTotals],
        splitter: StepSplitter,
        compiling_s: Callable[[StepGroup, int], float] = lambda group, first_count: 0.0,
    ) -> None:
        self.splitter, self.pauses, self.pace = splitter, Pauses(), RecentSteps(read)
        self.training_s, self._yield_gil = 0.0, Pacer()
        self.count = 1
        """Of the next step, from 0. The first step has no duration, and is never given."""
        self.trial_start: int | None = None
        """The count of a new trial's first step, until the clock has got past it."""
        self._queue, self._read, self._has_stepped = queue, read, False
        self._compiling_s = compiling_s
        self._collected_s = self._collected_lately = 0.0

    def advance(self) -> Iterator[StepGroup]:
        queued = take(self._queue, len(self._queue))
        collected_s = tracker.current.garbage_collection_s()
        collecting_s = collected_s - self._collected_s  # It fell roughly within these steps.
        for start in range(0, len(queued), _AT_ONCE):
            for group in self.splitter.split(queued[start : start + _AT_ONCE]):
                if group.is_real and not self._has_stepped:
                    self._has_stepped = True  # What came before the first real step is forgotten.
                    self.pauses, self.pace = Pauses(), RecentSteps(self._read)
                pause_s, training_s = self.pauses.judge(group, collecting_s)
                self.pace.add(group, pause_s)
                self._collected_s = self._collected_lately
                if group.is_real:
                    uncompiled_s = sum(group.seconds) - self._compiling_s(group, self.count)
                    self.training_s += max(min(training_s, uncompiled_s), 0.0)
                    yield group
                    self._note_steps(len(group.seconds) + group.skipped)
            self._yield_gil()
        self._collected_lately = collected_s
        self.pace.close_window()

    def _note_steps(self, steps: int) -> None:
        self.count += steps
        if self.trial_start is not None and self.count > self.trial_start:
            self.trial_start, self.pauses, self.pace = None, Pauses(), self.pace.afresh()

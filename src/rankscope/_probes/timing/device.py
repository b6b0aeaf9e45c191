"""The same marks on a GPU's clock. The host only queues work, so its own say little there."""

from collections import deque
from time import perf_counter
from typing import Any

from rankscope._base import dynamo
from rankscope._instruments import cuda
from rankscope._probes.timing import calls, marks
from rankscope._probes.timing.marks import RESUMED, STEP, Mark

_MAX_EVENTS = 8192
_READS_PER_STEP = 256
# Steps are skipped so that events take at most this share of the job's thread.
_MAX_LOAD = 0.001
_BURST_S = 0.002


class DeviceMarks:
    """All but `queue` is for the job's threads."""

    def __init__(self, device: int) -> None:
        self.queue: deque[Mark] = deque(maxlen=4 * _MAX_EVENTS)
        self._device, self._pool = device, cuda.EventPool(_MAX_EVENTS)
        self._recorded: deque[tuple[cuda.Mark | float, int]] = deque()
        self._previous: cuda.Mark | None = None
        self._clock = 1.0
        self._stream: Any = None
        """The one on which this step is being timed, if it is."""
        self._skipped, self._paid_until = 0, 0.0
        calls.time_calls(calls.ON_DEVICE)
        marks.current.note = self._note

    @dynamo.never_compiled
    def _note(self, mark: Mark) -> None:
        marks.current.queue.append(mark)
        if mark[1] < 0:
            self._collected = mark
        elif self._stream is not None or mark[1] >= STEP:
            began = perf_counter()
            dynamo.eagerly(self._end_step if mark[1] >= STEP else self._record, mark[1])
            cost = perf_counter() - began
            self._paid_until = max(self._paid_until, began - _BURST_S / _MAX_LOAD)
            self._paid_until += cost / _MAX_LOAD if self._stream is not None else 0.0

    def _record(self, code: int) -> None:
        """What is queued on a side stream does not hold this one up."""
        if cuda.in_use().current_stream(self._device) != self._stream:
            self._stream = None if code >= STEP else self._stream
        elif event := self._pool.record(self._device):
            self._recorded.extend([self._collected] * (code >= STEP))
            self._recorded.append((event, code))
        else:
            self._stream = None

    def _end_step(self, code: int) -> None:
        if self._stream is not None:
            self._record(code)
        self._read()
        self._skipped = 0 if self._stream is not None else self._skipped + 1
        if perf_counter() < self._paid_until or len(self._recorded) > _MAX_EVENTS // 2:
            self._stream = None
        elif self._stream is None and not cuda.is_capturing():
            self._stream, held = cuda.in_use().current_stream(self._device), len(self._recorded)
            self._recorded.append((self._skipped + 1, RESUMED))
            self._record(code)
            if len(self._recorded) == held + 1:  # The device has failed.
                self._recorded.pop()

    def _read(self) -> None:
        for _ in range(min(len(self._recorded), _READS_PER_STEP)):
            event, code = self._recorded[0]
            if not isinstance(event, cuda.Mark):
                self.queue.append((event, code))
            elif (elapsed := self._pool.elapsed(self._previous or event, event)) is None:
                return
            else:
                self._pool.release(self._previous)
                self._previous, self._clock = event, self._clock + max(elapsed, 0.0)
                self.queue.append((self._clock, code))
            self._recorded.popleft()

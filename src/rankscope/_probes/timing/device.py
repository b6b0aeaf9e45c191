"""The tracker's transitions on a GPU's clock. The host only queues work, so its clock misleads."""

from collections import deque
from time import perf_counter, thread_time
from typing import Any

from rankscope._base.interpreter import dynamo
from rankscope._instruments import accelerator
from rankscope._instruments.device_events import DeviceEvent, EventPool
from rankscope._probes.timing import calls, tracker
from rankscope._probes.timing.tracker import SKIPPED, STEP

_MAX_EVENTS = 8192
_READS_PER_STEP = 256
# Some steps go untimed, so that events take at most this share of the training thread's time.
_MAX_LOAD = 0.002
# So much time may be spent ahead of that share, so that every step of a young job is timed.
_ALLOWANCE_S = 0.05


class DeviceTransitions:
    """Records an event at each transition. Our own thread may use only `queue`."""

    def __init__(self, device: int) -> None:
        self.queue: deque[float] = deque()
        self._device, self._pool = device, EventPool(_MAX_EVENTS)
        self._recorded: deque[tuple[DeviceEvent, int]] = deque()
        self._previous: DeviceEvent | None = None
        self._clock = 0.0
        self._stream: Any = None
        """The stream on which the current step is timed. None during an untimed step."""
        self._skipped, self._untimed_until = 0, 0.0
        calls.time_calls(calls.ON_DEVICE)
        tracker.current.on_transition = self._on_transition

    @dynamo.never_compiled
    def _on_transition(self, now: float, code: int) -> None:
        if self._stream is not None or code >= STEP:
            has_work, began = self._stream is not None or bool(self._recorded), thread_time()
            dynamo.eagerly(self._end_step if code >= STEP else self._record, code)
            if has_work:
                since = max(self._untimed_until, now - _ALLOWANCE_S / _MAX_LOAD)
                self._untimed_until = since + (thread_time() - began) / _MAX_LOAD

    def _record(self, code: int) -> None:
        if accelerator.current_stream(self._device) != self._stream:
            # Work on a side stream does not delay the timed stream, so it gets no event.
            self._stream = None if code >= STEP else self._stream
        elif event := self._pool.record(self._device):
            self._recorded.append((event, code))
        else:
            self._stream = None

    def _end_step(self, code: int) -> None:
        if self._stream is not None:
            self._record(code)
        self._read()
        self._skipped = 0 if self._stream is not None else self._skipped + 1
        if perf_counter() < self._untimed_until or len(self._recorded) > _MAX_EVENTS // 2:
            self._stream = None
        elif self._stream is None and not accelerator.is_capturing():
            self._stream = accelerator.current_stream(self._device)
            self._record(code + self._skipped * SKIPPED)

    def _read(self) -> None:
        for _ in range(min(len(self._recorded), _READS_PER_STEP)):
            event, code = self._recorded[0]
            if (elapsed := self._pool.elapsed(self._previous or event, event)) is None:
                return
            self._pool.release(self._previous)
            self._previous, self._clock = event, self._clock + max(elapsed, 0.0)
            self.queue.extend((self._clock, code))
            self._recorded.popleft()

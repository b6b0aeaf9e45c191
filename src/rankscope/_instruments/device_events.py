"""Timing events on a GPU, used without starting the device and without waiting for it."""

from typing import Any, NamedTuple

from rankscope._base.errors import reraise_signal
from rankscope._instruments import accelerator


class DeviceEvent(NamedTuple):
    """A point in a stream's work."""

    native: Any
    device: int


class EventPool:
    """At most `size` reusable events for each device. Only the job's threads may use it.

    After a fault on the device, every call to it raises. The job must find that out for itself, so
    the pool swallows the error: it records nothing more, and reports no event as done.
    """

    def __init__(self, size: int = 256) -> None:
        self.has_failed = False
        """Whether the latest query raised, so that there is no point in asking again."""
        self._size = size
        self._free: dict[int, list[DeviceEvent]] = {}
        self._made: dict[int, int] = {}

    def record(self, device: int | None = None) -> DeviceEvent | None:
        """Record an event on the current stream of `device`, by default the job's training device.

        Returns None if that device is unused, a graph is being captured, or the pool is exhausted.
        """
        event = None
        try:
            if not accelerator.is_initialized() or accelerator.is_capturing():
                return None
            if device is None and (device := accelerator.usage.device) is None:
                device = accelerator.current_device()
            if event := self._take(device):
                event.native.record(accelerator.current_stream(device))
            return event
        except RuntimeError as error:
            self.release(event)
            reraise_signal(error)
            return None

    def _take(self, device: int) -> DeviceEvent | None:
        try:
            return self._free[device].pop()
        except (KeyError, IndexError):
            made = self._made.get(device, 0)
        if made >= self._size or not (made or accelerator.has_context(device)):
            return None
        self._made[device] = made + 1
        return DeviceEvent(accelerator.new_event(), device)

    def is_done(self, event: DeviceEvent) -> bool:
        """Whether the device has passed the event. False during a capture, which forbids asking."""
        self.has_failed = False
        try:
            may_ask = accelerator.is_initialized() and not accelerator.is_capturing()
            return may_ask and bool(event.native.query())
        except RuntimeError as error:
            reraise_signal(error)
            self.has_failed = True
            return False

    def elapsed(self, start: DeviceEvent, end: DeviceEvent) -> float | None:
        """The seconds between two events. None unless both are done, and on one device."""
        if start.device != end.device or not (self.is_done(end) and self.is_done(start)):
            return None
        try:
            return float(start.native.elapsed_time(end.native)) / 1000
        except RuntimeError as error:
            reraise_signal(error)
            return None

    def release(self, *events: DeviceEvent | None) -> None:
        """Return events to the pool, each only once. They need not be done."""
        for event in events:
            if event:
                self._free.setdefault(event.device, []).append(event)

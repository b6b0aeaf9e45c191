"""`@prof(device=True)`: the time between two GPU events, read once the device has passed both."""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING

from rankscope._base import names
from rankscope._base.errors import Guard, count_dropped
from rankscope._base.records import take
from rankscope._instruments import accelerator
from rankscope._instruments.device_events import DeviceEvent, EventPool
from rankscope._instruments.sites import Recorder, Site
from rankscope._telemetry import runtime

if TYPE_CHECKING:
    from rankscope._telemetry.pipeline import Pipeline
    from rankscope._telemetry.registry import Feed, Registry

# How many calls the host may be ahead of the device.
MAX_UNREAD = 1_024

_GUARD = Guard("timing a call on the device")
# The pool also has room for calls in progress. It outlives each pipeline, as its events must.
_pool = EventPool(3 * MAX_UNREAD)


class DeviceTimer:
    """One pipeline's unread calls. Only the job's threads may ask the device about them."""

    @staticmethod
    def of(pipeline: Pipeline) -> DeviceTimer:
        timer = DeviceTimer(pipeline.registry)
        pipeline.before_flush.append(timer.read_finished)
        return timer

    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._feeds: dict[Recorder, Feed] = {}
        self._unread: deque[tuple[Recorder, DeviceEvent, DeviceEvent]] = deque()

    def add(self, recorder: Recorder, start: DeviceEvent) -> None:
        if len(self._unread) >= MAX_UNREAD:
            count_dropped("metrics", "queue_full")
        elif end := _pool.record(start.device):
            self._unread.append((recorder, start, end))
            return
        _pool.release(start)

    def read_finished(self) -> None:
        while oldest := take(self._unread, 1):
            recorder, start, end = oldest[0]
            if (seconds := _pool.elapsed(start, end)) is None:
                self._unread.appendleft(oldest[0])
                return
            _pool.release(start, end)
            self._feed(recorder).pending.append(seconds)

    def _feed(self, recorder: Recorder) -> Feed:
        if recorder not in self._feeds:
            labels = recorder.duration.attributes
            series = self._registry.series(names.PROF_DEVICE_DURATION, "histogram", "s", labels)
            self._feeds.setdefault(recorder, self._registry.feed(series))
        return self._feeds[recorder]


def begin(site: Site) -> DeviceEvent | None:
    if accelerator.is_initialized():
        with _GUARD:
            return _pool.record() if site.bind() else None
    return None


def end(site: Site, start: DeviceEvent) -> None:
    with _GUARD:
        if (recorder := site.bind()) and (pipeline := runtime.started()):
            timer = pipeline.attachment(DeviceTimer.of)
            timer.add(recorder, start)
            timer.read_finished()
        else:  # The configuration changed during the call.
            _pool.release(start)

"""CUDA events, with no start of CUDA and no wait for it.

Only `in_use` and `usage` are for our own threads. Any other call can block behind the driver's
lock, and during a graph's capture a query from any thread breaks the capture.
"""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from rankscope._base.errors import reraise_signal
from rankscope._base.interpreter import patching


class Usage:
    """What the job's threads have been seen to do with CUDA."""

    def __init__(self) -> None:
        self.device: int | None = None
        """The one that it trains on. The current device differs by thread, and may be unused."""
        self.kept: list[object] = []
        """Every event. To free one in a forked child would abort the child."""
        self.captures = 0
        """How many graphs are being captured by any thread, of those since `watch_captures`."""
        self.has_captured = False
        self.on_captured: Callable[[Any], None] = lambda graph: None
        self._capturing: set[int] = set()
        self._watched: set[type] = set()

    def watch_captures(self, graph_class: Any) -> None:
        if graph_class in self._watched:
            return
        self._watched.add(graph_class)
        patching.wrap_method(graph_class, "capture_begin", self._begin)
        # torch 2.14 can end a capture in two halves, and the stream is free after the first.
        for name in ("capture_end", "capture_end_pre"):
            patching.wrap_method(graph_class, name, self._end)

    def _note(self, graph: Any, is_capturing: bool) -> None:
        (self._capturing.add if is_capturing else self._capturing.discard)(id(graph))
        self.captures, self.has_captured = len(self._capturing), True

    def _begin(self, begin: Callable[..., Any], graph: Any, *args: Any, **kwargs: Any) -> Any:
        was_capturing = id(graph) in self._capturing
        self._note(graph, True)
        try:
            return begin(graph, *args, **kwargs)
        except BaseException:
            self._note(graph, was_capturing)
            raise

    def _end(self, end: Callable[..., Any], graph: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return end(graph, *args, **kwargs)
        finally:
            if id(graph) in self._capturing:
                self._note(graph, False)
                self.on_captured(graph)


usage = Usage()


def in_use() -> Any:
    """`torch.cuda`, if the job has initialised it in this very process. Otherwise None."""
    cuda = sys.modules.get("torch.cuda")
    is_initialized = getattr(cuda, "is_initialized", None)  # It may be half imported.
    return cuda if is_initialized and is_initialized() else None  # False in a fork.


def is_capturing() -> bool:
    """Whether a graph is being captured, on the current stream or by another thread."""
    if not (cuda := in_use()):
        return False
    usage.watch_captures(cuda.CUDAGraph)
    if graph_class := getattr(sys.modules.get("torch.accelerator"), "Graph", None):
        usage.watch_captures(graph_class)
    return bool(usage.captures or cuda.is_current_stream_capturing())


def _has_context(device: int) -> bool:
    """An event on a device that the job has not used would take hundreds of megabytes there."""
    ask = getattr(sys.modules["torch"]._C, "_cuda_hasPrimaryContext", None)
    return bool(ask(device) if ask else in_use().memory_reserved(device))


class Mark(NamedTuple):
    """A point in a stream's work."""

    event: Any
    device: int


class EventPool:
    """At most `size` timing events for each device.

    After a fault on the device every CUDA call raises. That is the job's to find out, so here it
    only means that nothing is recorded and nothing is ever done.
    """

    def __init__(self, size: int = 256) -> None:
        self.has_failed = False
        """Whether the latest query raised, so that there is no point in asking again."""
        self._size = size
        self._free: dict[int, list[Mark]] = {}
        self._made: dict[int, int] = {}

    def record(self, device: int | None = None) -> Mark | None:
        """Mark the current stream of `device`, by default the one that the job trains on.

        None if that device is not in use, a capture is on, or the pool is exhausted.
        """
        mark = None
        try:
            if not (cuda := in_use()) or is_capturing():
                return None
            if device is None:
                device = cuda.current_device() if usage.device is None else usage.device
            if mark := self._take(cuda, device):
                mark.event.record(cuda.current_stream(device))
            return mark
        except RuntimeError as error:
            self.release(mark)
            reraise_signal(error)
            return None

    def _take(self, cuda: Any, device: int) -> Mark | None:
        try:
            return self._free[device].pop()
        except (KeyError, IndexError):
            made = self._made.get(device, 0)
        if made >= self._size or not (made or _has_context(device)):
            return None
        self._made[device] = made + 1
        mark = Mark(cuda.Event(enable_timing=True), device)
        usage.kept.append(mark)
        return mark

    def is_done(self, mark: Mark) -> bool:
        """Whether the device has passed the mark. False during a capture, when none may ask."""
        self.has_failed = False
        try:
            return bool(in_use() and not is_capturing() and mark.event.query())
        except RuntimeError as error:
            reraise_signal(error)
            self.has_failed = True
            return False

    def elapsed(self, start: Mark, end: Mark) -> float | None:
        """Seconds between two marks. None unless both are done, and on one device."""
        if start.device != end.device or not (self.is_done(end) and self.is_done(start)):
            return None
        try:
            return float(start.event.elapsed_time(end.event)) / 1000
        except RuntimeError as error:
            reraise_signal(error)
            return None

    def release(self, *marks: Mark | None) -> None:
        """Give marks back, each once. They need not be done."""
        for mark in marks:
            if mark:
                self._free.setdefault(mark.device, []).append(mark)

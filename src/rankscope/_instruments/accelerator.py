"""All that rankscope asks of a GPU. No other module names `torch.cuda` or `torch.accelerator`.

The calls go to `torch.cuda`, which also serves ROCm. `torch.accelerator` cannot say whether a
device is initialized, and initializes it when asked for a stream. Other kinds of device are left
alone, because reading from them can wait or compile.

rankscope's own threads may use only `is_initialized`, `device_count`, `uuid` and `usage`. Any other
call can block on the driver's lock, and a query from any thread breaks a graph's capture.
"""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

from rankscope._base.errors import reraise_signal
from rankscope._base.interpreter import patching

_GRAPH_CLASSES = {"torch.cuda.graphs": "CUDAGraph", "torch.accelerator.graphs": "Graph"}
_DEVICE_SELECTORS = {"torch.cuda": "set_device", "torch.accelerator": "set_device_index"}


def _backend() -> Any:
    """torch's module for the device, once the job has imported it. Tests put a stand-in here."""
    return sys.modules.get("torch.cuda")


# Tensors and memory


def holds(value: object) -> bool:
    """Whether `value` is a tensor on a kind of device that this module supports."""
    return getattr(value, "is_cuda", None) is True


def pinned_bytes(shape: tuple[int, ...]) -> Any:
    """A tensor in host memory that the device can copy to without blocking the host."""
    torch = sys.modules["torch"]
    return torch.empty(shape, dtype=torch.uint8, device="cpu", pin_memory=True)


class AllocatorStats(NamedTuple):
    allocated: int
    reserved: int
    peak: int
    """The most that was allocated, since the start or since the job last reset it."""
    limit: int
    retries: int
    """How often an allocation had to free the cache first, which waits for the device."""
    failures: int


def allocator_stats() -> AllocatorStats | None:
    """Of the device that the job trains on. They are counters on the host, so nothing waits."""
    if not is_initialized() or is_capturing():
        return None
    backend = _backend()
    device = current_device() if usage.device is None else usage.device
    try:
        stats = backend.memory_stats_as_nested_dict(device)
        allocated, reserved = stats["allocated_bytes"]["all"], stats["reserved_bytes"]["all"]
    except (RuntimeError, KeyError) as error:  # An allocator that the job has plugged in has none.
        reraise_signal(error)
        return None
    if not reserved["peak"]:
        return None
    share = getattr(backend, "get_per_process_memory_fraction", lambda device: 1.0)
    try:
        fraction = share(device) or 1.0
    except RuntimeError as error:
        reraise_signal(error)
        fraction = 1.0
    return AllocatorStats(
        allocated["current"],
        reserved["current"],
        allocated["peak"],
        int(backend.get_device_properties(device).total_memory * fraction),
        stats.get("num_alloc_retries", 0),
        stats.get("num_ooms", 0),
    )


def profiler_activities() -> list[Any]:
    """What torch's profiler should record. Asking for the device would start an unused one."""
    profiler = sys.modules["torch"].profiler
    kinds = [profiler.ProfilerActivity.CPU, *[profiler.ProfilerActivity.CUDA] * is_initialized()]
    return [kind for kind in kinds if kind in profiler.supported_activities()]


def selecting_jobs_device() -> AbstractContextManager[object]:
    """A profiler waits for the selected device as it stops, and would start an unused one."""
    is_elsewhere = is_initialized() and usage.device not in (None, current_device())
    return _backend().device(usage.device) if is_elsewhere else nullcontext()


# Identity


def is_initialized() -> bool:
    """Whether the job has started the device in this process. It has not in a forked child."""
    ask = getattr(_backend(), "is_initialized", None)  # The module may be half imported.
    return bool(ask and ask())


def device_count() -> int:
    return int(_backend().device_count())


def current_device() -> int:
    """The device that this thread has selected."""
    return int(_backend().current_device())


def uuid(device: int) -> str:
    # torch caches the properties when it starts the device, so this does not reach the driver.
    return str(getattr(_backend().get_device_properties(device), "uuid", ""))


def has_context(device: int) -> bool:
    """Whether the job has used this device. A first use takes hundreds of megabytes there."""
    ask = getattr(sys.modules["torch"]._C, "_cuda_hasPrimaryContext", None)
    return bool(ask(device) if ask else _backend().memory_reserved(device))


def toolkit_versions() -> dict[str, str]:
    """The versions of the libraries that torch was built with. Asking does not start the device."""
    built = sys.modules.get("torch.version")
    found = {name: str(v) for name in ("cuda", "hip") if (v := getattr(built, name, None))}
    nccl = getattr(_backend(), "nccl", None)
    if nccl and hasattr(sys.modules["torch"]._C, "_nccl_version"):
        found["nccl"] = ".".join(map(str, nccl.version()))
    return found


def on_device_selected(callback: Callable[[int], None]) -> None:
    """Call back with the device's index, on the job's thread, whenever the job selects one."""

    def after(*args: Any, **kwargs: Any) -> None:
        if is_initialized():
            callback(current_device())

    for module, name in _DEVICE_SELECTORS.items():
        patching.when_imported(module, partial(patching.observe, name=name, after=after))


# Streams and events


def current_stream(device: int) -> Any:
    return _backend().current_stream(device)


def new_event() -> Any:
    """A timing event, with torch's methods `record`, `query` and `elapsed_time`."""
    event = _backend().Event(enable_timing=True)
    usage.events.append(event)
    return event


# Graphs


def on_graph_class(callback: Callable[[Any], None]) -> None:
    """Call back with each of torch's classes for device graphs, once the job has imported it."""

    def on_import(name: str, module: ModuleType) -> None:
        if graph_class := patching.find(module, name, "sign of progress from CUDA graphs"):
            callback(graph_class)

    for module, name in _GRAPH_CLASSES.items():
        patching.when_imported(module, partial(on_import, name))


def is_capturing() -> bool:
    """Whether a graph is being captured, on the current stream or by another thread."""
    if not is_initialized():
        return False
    backend = _backend()
    usage.watch_captures(backend.CUDAGraph)
    if graph_class := getattr(sys.modules.get("torch.accelerator"), "Graph", None):
        usage.watch_captures(graph_class)
    return bool(usage.captures or backend.is_current_stream_capturing())


class DeviceUsage:
    """What the job's threads have been seen to do with the device."""

    def __init__(self) -> None:
        self.device: int | None = None
        """The device that the job trains on. A thread's current device may be an unused one."""
        self.events: list[object] = []
        """Keeps every event alive, because freeing one in a forked child aborts the child."""
        self.captures = 0
        """How many graphs of the watched classes are being captured, by any thread."""
        self.has_captured = False
        self.on_captured: Callable[[Any], None] = lambda graph: None
        self._capturing: set[int] = set()
        self._watched: set[type] = set()

    def watch_captures(self, graph_class: Any) -> None:
        if graph_class in self._watched:
            return
        self._watched.add(graph_class)
        patching.wrap_method(graph_class, "capture_begin", self._begin)
        # torch 2.14 can end a capture with two calls, and the stream is free after the first.
        for name in ("capture_end", "capture_end_pre"):
            patching.wrap_method(graph_class, name, self._end)

    def _set_capturing(self, graph: Any, is_on: bool) -> None:
        (self._capturing.add if is_on else self._capturing.discard)(id(graph))
        self.captures, self.has_captured = len(self._capturing), True

    def _begin(self, begin: Callable[..., Any], graph: Any, *args: Any, **kwargs: Any) -> Any:
        was_capturing = id(graph) in self._capturing
        self._set_capturing(graph, True)
        try:
            return begin(graph, *args, **kwargs)
        except BaseException:
            self._set_capturing(graph, was_capturing)
            raise

    def _end(self, end: Callable[..., Any], graph: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return end(graph, *args, **kwargs)
        finally:
            if id(graph) in self._capturing:
                self._set_capturing(graph, False)
                self.on_captured(graph)


usage = DeviceUsage()

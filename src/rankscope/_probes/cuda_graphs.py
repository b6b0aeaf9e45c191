"""CUDA graphs. A replay runs no Python and passes the flight recorder by, and yet is progress."""

from collections.abc import Callable
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

from rankscope._base import patching
from rankscope._instruments import cuda
from rankscope._probes.probe import Probe

_FEATURE = "sign of progress from CUDA graphs"


class CudaGraphs(Probe):
    name, counts = "cuda_graphs", "training"

    def __init__(self) -> None:
        self._replays = self._steps_taken = 0
        self._steps: WeakKeyDictionary[object, int] = WeakKeyDictionary()
        self.on_replayed_step: Callable[[], None] = lambda: None
        patching.when_imported("torch.cuda.graphs", self._hook)

    def _hook(self, module: ModuleType) -> None:
        if graph := patching.find(module, "CUDAGraph", _FEATURE):
            patching.wrap(graph, "replay", _FEATURE, self._replay)
            cuda.usage.watch_captures(graph)
            patching.wrap(graph, "capture_end", _FEATURE, self._end)

    def _replay(self, replay: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._replays += 1
        result = replay(*args, **kwargs)
        for _ in range(self._steps.get(replay.__self__, 0) if self._steps else 0):  # type: ignore[attr-defined]
            self.on_replayed_step()
        return result

    def _end(self, end: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        taken, self._steps_taken = self._steps_taken, 0
        result = end(*args, **kwargs)
        if taken:
            self._steps[end.__self__] = taken  # type: ignore[attr-defined]
        return result

    def take_step(self) -> None:
        """An optimizer's step has only gone into a graph, and is counted with each replay."""
        self._steps_taken += 1

    def is_capturing(self) -> bool:
        return cuda.usage.captures > 0

    def progress(self) -> int:
        return self._replays

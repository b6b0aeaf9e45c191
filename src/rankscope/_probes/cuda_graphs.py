"""CUDA graphs. A replay runs no Python and passes the flight recorder by, and yet is progress."""

from collections.abc import Callable
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

from rankscope._base import patching
from rankscope._probes.probe import Probe

_FEATURE = "sign of progress from CUDA graphs"


class CudaGraphs(Probe):
    name, counts = "cuda_graphs", "training"

    def __init__(self) -> None:
        self._replays = self._captures = self._steps_taken = 0
        self._steps: WeakKeyDictionary[object, int] = WeakKeyDictionary()
        self.on_replayed_step: Callable[[], None] = lambda: None
        patching.when_imported("torch.cuda.graphs", self._hook)

    def _hook(self, module: ModuleType) -> None:
        if graph := patching.find(module, "CUDAGraph", _FEATURE):
            patching.wrap(graph, "replay", _FEATURE, self._replay)
            patching.wrap(graph, "capture_begin", _FEATURE, self._begin)
            patching.wrap(graph, "capture_end", _FEATURE, self._end)

    def _replay(self, replay: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._replays += 1
        result = replay(*args, **kwargs)
        for _ in range(self._steps.get(replay.__self__, 0) if self._steps else 0):  # type: ignore[attr-defined]
            self.on_replayed_step()
        return result

    def _begin(self, begin: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._captures, self._steps_taken = self._captures + 1, 0
        try:
            return begin(*args, **kwargs)
        except BaseException:
            self._captures -= 1
            raise

    def _end(self, end: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return end(*args, **kwargs)
        finally:
            self._captures = max(self._captures - 1, 0)
            if self._steps_taken:
                self._steps[end.__self__] = self._steps_taken  # type: ignore[attr-defined]

    def takes_step(self) -> bool:
        """Whether an optimizer's step only goes into a graph, to be counted with each replay."""
        self._steps_taken += self._captures > 0
        return self._captures > 0

    def is_capturing(self) -> bool:
        return self._captures > 0

    def progress(self) -> int:
        return self._replays

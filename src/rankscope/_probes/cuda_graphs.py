"""CUDA graphs. A replay runs no Python and passes the flight recorder by, and yet is progress."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from rankscope._base import patching
from rankscope._probes.probe import Probe

_FEATURE = "sign of progress from CUDA graphs"


class CudaGraphs(Probe):
    name, counts = "cuda_graphs", "training"

    def __init__(self) -> None:
        self._replays = self._captures = 0
        patching.when_imported("torch.cuda.graphs", self._hook)

    def _hook(self, module: ModuleType) -> None:
        if graph := patching.find(module, "CUDAGraph", _FEATURE):
            patching.wrap(graph, "replay", _FEATURE, self._replay)
            patching.wrap(graph, "capture_begin", _FEATURE, self._begin)
            patching.wrap(graph, "capture_end", _FEATURE, self._end)

    def _replay(self, replay: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._replays += 1
        return replay(*args, **kwargs)

    def _begin(self, begin: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._captures += 1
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

    def is_capturing(self) -> bool:
        return self._captures > 0

    def progress(self) -> int:
        return self._replays

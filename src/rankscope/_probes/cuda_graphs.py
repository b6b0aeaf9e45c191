"""CUDA graphs. A replay runs no Python and passes the flight recorder by, and yet is progress."""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

from rankscope._base.interpreter import patching
from rankscope._instruments import cuda
from rankscope._probes.probe import Probe

_CLASSES = {"torch.cuda.graphs": "CUDAGraph", "torch.accelerator.graphs": "Graph"}


class CudaGraphs(Probe):
    name, counts = "cuda_graphs", "training"

    def __init__(self) -> None:
        self._replays = self._steps_taken = 0
        self._steps: WeakKeyDictionary[object, int] = WeakKeyDictionary()
        self.on_replayed_step: Callable[[], None] = lambda: None
        cuda.usage.on_captured = self._note_captured
        for module, name in _CLASSES.items():
            patching.when_imported(module, partial(self._hook, name))

    def _hook(self, name: str, module: ModuleType) -> None:
        if graph_class := patching.find(module, name, "sign of progress from CUDA graphs"):
            patching.wrap_method(graph_class, "replay", self._replay)
            cuda.usage.watch_captures(graph_class)

    def _replay(self, replay: Callable[..., Any], graph: Any, *args: Any, **kwargs: Any) -> Any:
        self._replays += 1
        result = replay(graph, *args, **kwargs)
        for _ in range(self._steps.get(graph, 0) if self._steps else 0):
            self.on_replayed_step()
        return result

    def _note_captured(self, graph: Any) -> None:
        self._steps[graph], self._steps_taken = self._steps_taken, 0

    def take_step(self) -> None:
        """An optimizer's step has only gone into a graph, and is counted with each replay."""
        self._steps_taken += 1

    def progress(self) -> int:
        return self._replays

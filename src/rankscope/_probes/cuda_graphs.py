"""Counts each replay of a CUDA graph as progress. No hook and no flight recorder sees one."""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from rankscope._base.interpreter import patching
from rankscope._instruments import accelerator
from rankscope._probes.probe import Probe


class CudaGraphProbe(Probe):
    name, counts = "cuda_graphs", "training"

    def __init__(self) -> None:
        self._replays = self._captured_steps = 0
        self._steps_by_graph: WeakKeyDictionary[object, int] = WeakKeyDictionary()
        self.on_replayed_step: Callable[[], None] = lambda: None
        accelerator.usage.on_captured = self._on_captured
        accelerator.on_graph_class(self._hook)

    def _hook(self, graph_class: Any) -> None:
        patching.wrap_method(graph_class, "replay", self._replay)
        accelerator.usage.watch_captures(graph_class)

    def _replay(self, replay: Callable[..., Any], graph: Any, *args: Any, **kwargs: Any) -> Any:
        self._replays += 1
        result = replay(graph, *args, **kwargs)
        for _ in range(self._steps_by_graph.get(graph, 0) if self._steps_by_graph else 0):
            self.on_replayed_step()
        return result

    def _on_captured(self, graph: Any) -> None:
        self._steps_by_graph[graph], self._captured_steps = self._captured_steps, 0

    def note_captured_step(self) -> None:
        """An optimizer's step went into a graph without running. Each replay will count it."""
        self._captured_steps += 1

    def progress(self) -> int:
        return self._replays

"""How the job's DataLoaders are set up, and what it costs them to start their workers again."""

import time
import weakref
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from rankscope._base import names
from rankscope._base.interpreter import patching
from rankscope._model.parts.wastes import Loading, Restarts
from rankscope._probes.hotspots.workers import LoaderWorkers
from rankscope._probes.probe import Moment, Probe
from rankscope._probes.timing import tracker
from rankscope._probes.timing.export import StepExport
from rankscope._telemetry import runtime

# A job may well have this many loaders. If it keeps making more, each new one is a restart too.
_USUAL_LOADERS = 3
_REMEMBERED = 16


@dataclass
class _Restart:
    began_at: float
    step: int
    is_new_loader: bool
    start_s: float
    stop_s: float


class LoadingProbe(Probe):
    name = "loaders"

    def __init__(self, workers: LoaderWorkers, steps_done: Callable[[], int]) -> None:
        self._workers, self._steps_done = workers, steps_done
        self._loaders: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._new_loaders, self._count = 0, 0
        self._first: _Restart | None = None
        self._latest: deque[_Restart] = deque()
        self._earlier_s = self._stop_s = self._stopping_at = 0.0
        self._batches_by_workers: Counter[int] = Counter()
        patching.when_imported("torch.utils.data.dataloader", self._hook)

    def _hook(self, module: ModuleType) -> None:
        iterator = module._MultiProcessingDataLoaderIter
        patching.observe(iterator, "__init__", after=self._note_start)
        patching.observe(iterator, "_shutdown_workers", self._note_stopping, self._note_stop)

    def _note_stopping(self, iterator: Any) -> None:
        self._stopping_at = time.perf_counter()

    def _note_stop(self, result: None, iterator: Any) -> None:
        if tracker.current.on_training_thread():
            self._stop_s += time.perf_counter() - self._stopping_at

    def _note_start(self, result: None, iterator: Any, loader: Any) -> None:
        stop_s, self._stop_s = self._stop_s, 0.0
        if is_new := id(loader) not in self._loaders:
            self._loaders[id(loader)] = loader
            self._new_loaders += 1
        is_restart = not is_new or self._new_loaders > _USUAL_LOADERS
        # A thread that prefetches hides the start, and before the first step it is start-up.
        if is_restart and tracker.current.on_training_thread() and (step := self._steps_done()):
            began_at = self._workers.began_at
            restart = _Restart(began_at, step, is_new, time.perf_counter() - began_at, stop_s)
            self._first, self._count = self._first or restart, self._count + 1
            self._latest.append(restart)

    def _note_batch(self, iterator: Any, batch: Any) -> None:
        tracker.current.on_batch.discard(self._note_batch)
        if (workers := getattr(iterator, "_num_workers", None)) is not None:
            self._batches_by_workers[int(workers)] += 1

    def read(self, moment: Moment) -> Loading | None:
        tracker.current.on_batch.add(self._note_batch)
        if not ((seen := dict(self._batches_by_workers)) or self._first):
            return None
        return Loading(max(seen, key=seen.__getitem__, default=None), self._restarts())

    def _restarts(self) -> Restarts | None:
        self._workers.receive()
        if not (first := self._first):
            return None
        latest = list(self._latest)
        took = {each.began_at: each.took_s for each in list(self._workers.starts)}
        for each in latest:
            each.start_s = max(each.start_s, took.get(each.began_at, 0.0))
        costs = [each.start_s + each.stop_s for each in latest]
        total_s = self._earlier_s + sum(costs)
        for cost_s in costs[:-_REMEMBERED]:
            self._earlier_s += cost_s
            self._latest.popleft()
        if pipeline := runtime.started():
            pipeline.attachment(StepExport).total(names.LOADER_START_TIME, "s", total_s)
        span_s, offset = latest[-1].began_at - latest[0].began_at, time.time() - time.perf_counter()
        return Restarts(
            self._count,
            round(total_s, 3),
            round(first.began_at + offset, 2),
            first.step,
            round(min(sum(costs[:-1]) / span_s, 1.0), 3) if span_s else 0.0,
            round(latest[-1].began_at + offset, 2),
            2 * sum(each.is_new_loader for each in latest) > len(latest),
        )

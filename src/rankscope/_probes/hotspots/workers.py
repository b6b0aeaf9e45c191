"""The rank's side of watching its DataLoaders' workers, however they are started."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from types import ModuleType
from typing import Any

from rankscope._base.errors import Guard
from rankscope._base.interpreter import patching
from rankscope._base.system.descriptors import inode, move_aside
from rankscope._model import codec
from rankscope._model.parts.hotspots import CodeLine, WorkerStart
from rankscope._probes.hotspots.in_worker import START, LoaderWorker, WorkerTask
from rankscope._probes.timing import tracker

_MAX_SAMPLES = 256
_PIPE_BYTES = 2**16
# A spawned worker must start even if it cannot import rankscope.
_IN_SPAWNED_WORKER = """
try:
    from rankscope._probes.hotspots.in_worker import LoaderWorker, WorkerTask
    LoaderWorker(pipe.detach(), WorkerTask(*task))
except Exception:
    pass
"""


class _StartsOnUnpickling:
    """Travels with a spawned `Process`, whose interpreter starts without rankscope."""

    def __init__(self, pipe: int, task: WorkerTask) -> None:
        self._pipe, self._task = pipe, task

    def __reduce__(self) -> tuple[Any, ...]:
        from multiprocessing.reduction import DupFd

        return exec, (_IN_SPAWNED_WORKER, {"pipe": DupFd(self._pipe), "task": tuple(self._task)})


class LoaderWorkers:
    def __init__(self) -> None:
        self.schedule: Callable[[], tuple[float, float] | None] = lambda: None
        self.starts: deque[WorkerStart] = deque(maxlen=64)
        self.began_at = 0.0
        """When the rank last began to start a loader's workers."""
        self._reader = self._writer = -1
        self._inode: tuple[int, ...] = ()
        self._samples: deque[tuple[float, float, bytes]] = deque(maxlen=_MAX_SAMPLES)
        self._workers = self._started = 0
        self._forking: tuple[int, WorkerTask] | None = None
        patching.when_imported("torch.utils.data.dataloader", self._hook)
        os.register_at_fork(after_in_child=self._in_child)

    def _hook(self, module: ModuleType) -> None:
        from multiprocessing.process import BaseProcess

        patching.observe(module._MultiProcessingDataLoaderIter, "__init__", self._note_loader)
        patching.wrap_method(BaseProcess, "start", self._start)

    def _note_loader(self, iterator: Any, loader: Any) -> None:
        self.began_at, self._started = time.perf_counter(), 0
        self._workers = int(loader.num_workers)
        if not self._has_pipe():
            self._reader, self._writer = map(move_aside, os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC))
            self._inode = inode(self._reader)

    def _has_pipe(self) -> bool:
        return bool(self._inode) and inode(self._reader) == inode(self._writer) == self._inode

    def _start(self, start: Callable[[Any], None], process: Any) -> None:
        is_worker = getattr(vars(process).get("_target"), "__name__", "") == "_worker_loop"
        is_expected = self._started < self._workers and tracker.current.thread
        if not (is_worker and is_expected and self._has_pipe()):
            return start(process)
        task = WorkerTask(self.began_at, not self._started, self._workers, self.schedule())
        self._started += 1
        self._forking = threading.get_ident(), task
        process._rankscope = _StartsOnUnpickling(self._writer, task)
        try:
            return start(process)
        finally:
            self._forking = None
            del process._rankscope

    def _in_child(self) -> None:
        forking, self._forking, self._inode = self._forking, None, ()
        if forking and forking[0] == threading.get_ident():
            with Guard("watching a loader's worker"):
                LoaderWorker(self._writer, forking[1])

    def receive(self) -> None:
        """Lines are written whole, and one read empties the pipe, so none is ever cut."""
        with suppress(BlockingIOError):
            data = os.read(self._reader, 16 * _PIPE_BYTES) if self._has_pipe() else b""
            for label, _, text in (line.partition(b" ") for line in data.splitlines()):
                if label == START:
                    self.starts.append(codec.from_json(WorkerStart, text))
                else:
                    at, seconds = map(float, label.split(b","))
                    self._samples.append((at, seconds, text))

    def running_at(self, moment: float) -> tuple[CodeLine, ...]:
        """The stack of a busy worker, from the nearest sample. Empty while none has started."""
        at, seconds, text = min(
            self._samples, key=lambda each: abs(each[0] - moment), default=(0.0, 0.0, b"")
        )
        is_near = text and abs(at - moment) <= 1.5 * seconds
        return codec.from_json(tuple[CodeLine, ...], text) if is_near else ()

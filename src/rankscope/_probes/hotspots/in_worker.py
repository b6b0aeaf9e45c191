"""What runs inside a DataLoader's worker. It writes lines to a pipe that its rank reads."""

import os
import sys
import threading
import time
from contextlib import suppress
from typing import Any, NamedTuple

from rankscope._base.interpreter import frames, patching
from rankscope._base.system.descriptors import inode
from rankscope._model import codec
from rankscope._model.parts.hotspots import WorkerStart
from rankscope._probes.hotspots import folding
from rankscope._probes.hotspots.sampler import Sampler, Schedule

START = b"start"
"""Begins the line of a `WorkerStart`. That of a sampled stack begins with its time and weight."""
_ATOMIC_BYTES = 4096


class WorkerTask(NamedTuple):
    began_at: float
    """When the rank began to start this loader's workers."""
    is_first: bool
    workers: int
    schedule: tuple[float, float] | None
    """That of the rank's sampler, whose rate the workers share. None if hot spots are off."""


class LoaderWorker:
    def __init__(self, pipe: int, task: WorkerTask) -> None:
        self._pipe, self._inode, self._task = pipe, inode(pipe), task
        self._thread = threading.get_ident()
        self._fetches: list[float] = []
        """When each of the first two fetches began and ended."""
        if task.schedule:
            Sampler(self._sample, Schedule(*task.schedule), task.workers)
        if task.is_first and (module := sys.modules.get("torch.utils.data._utils.fetch")):
            patching.observe(module._MapDatasetFetcher, "fetch", self._note_fetch, self._note_fetch)
            patching.observe(module._BaseDatasetFetcher, "__init__", after=self._note_ready)

    def _write(self, label: bytes, message: object) -> None:
        line = b"%s %s\n" % (label, codec.to_json(message).encode())
        # The job may have closed the pipe, and opened a file under the same number.
        if len(line) <= _ATOMIC_BYTES and inode(self._pipe) == self._inode:
            with suppress(OSError):
                os.write(self._pipe, line)

    def _sample(self, seconds: float) -> None:
        stack = frames.places(self._thread)
        # A forked worker still has its rank's frames below its own.
        depth = next((at for at, frame in enumerate(stack) if frame[1] == "_worker_loop"), 0)
        is_idle = depth and stack[depth - 1][0].endswith("multiprocessing/queues.py")
        if depth and not is_idle:
            self._write(
                b"%.4f,%.4f" % (time.perf_counter(), seconds), folding.fold(stack[:depth], True)
            )

    def _note_ready(self, *_: Any) -> None:
        if not self._fetches:
            began_at = self._task.began_at
            self._write(START, WorkerStart(began_at, time.perf_counter() - began_at))

    def _note_fetch(self, *_: Any) -> None:
        """A dataset often opens its files at the first fetch, which is then a part of the start."""
        if len(self._fetches) < 4:
            self._fetches.append(time.perf_counter())
            if len(self._fetches) == 4:
                ready_at, first_at, second_began, second_at = self._fetches
                warm_at = max(first_at - (second_at - second_began), ready_at)
                self._write(START, WorkerStart(self._task.began_at, warm_at - self._task.began_at))

"""How busy the loaders are that work ahead of the job, from samples.

A rank that waits for a peer gives its loader time to catch up, and so never waits for data. Only
this shows that its loader is as slow as the peer's.
"""

import sys
import weakref
from collections.abc import Iterable
from types import FrameType, ModuleType
from typing import Any

from rankscope._base import frames, patching
from rankscope._probes.timing import calls, marks

_QUEUES = {"queue": "Queue", "multiprocessing.queues": "Queue"}


def _calls(innermost: FrameType, method: str) -> Any:
    """The class of the queue whose `method` this thread is blocked in."""
    for frame in frames.outward(innermost, 3):
        if frame.f_code.co_name == method and frame.f_globals["__name__"] in _QUEUES:
            return frame.f_globals["Queue"]
    return None


class Loaders:
    def __init__(self) -> None:
        self.samples, self.busy = 0, 0.0
        self.has_queue = False
        """The job's thread takes its batches from a queue of its own."""
        self._iterators: list[weakref.ref[Any]] = []
        self._has_slack = False
        patching.when_imported("torch.utils.data.dataloader", self._hook)

    def _hook(self, module: ModuleType) -> None:
        patching.observe(module._MultiProcessingDataLoaderIter, "_reset", after=self._note)

    def _note(self, result: None, iterator: Any, *args: Any, **kwargs: Any) -> None:
        others = [each for each in self._iterators if each() not in (None, iterator)]
        self._iterators = [*others[-7:], weakref.ref(iterator)]

    def look(self, innermost: FrameType) -> bool:
        """At a stack that is in no phase. From then on, waits on such a queue count as data."""
        if not (queue := _calls(innermost, "get")):
            return False
        self.has_queue = True
        calls.time_method(queue, "get", marks.DATA)
        return True

    def sample(self, other_threads: Iterable[FrameType]) -> None:
        is_held_up = any(_calls(frame, "put") for frame in other_threads)
        self._has_slack |= is_held_up
        shares = [share for each in self._iterators if (share := _busy_share(each())) is not None]
        if shares or self._has_slack:
            self.samples += 1
            self.busy += max(shares) if shares else not is_held_up


def _busy_share(iterator: Any) -> float | None:
    if iterator is None or iterator._shutdown or sys.platform == "darwin":  # It has no `qsize`.
        return None
    in_hand = iterator._tasks_outstanding - iterator._data_queue.qsize()
    return float(min(max(in_hand / iterator._num_workers, 0), 1))

"""How busy the data loaders are that prefetch for the job, estimated from samples.

A rank that waits for a peer gives its own loader time to catch up, and so never waits for data.
Only the loader's busy share shows that it is as slow as the peer's.
"""

import sys
import weakref
from collections.abc import Iterable, Sequence
from types import CodeType, ModuleType
from typing import Any

from rankscope._base.interpreter import frames, patching
from rankscope._probes.timing import calls, tracker

_QUEUES = ("queue", "multiprocessing.queues")


def _queue_called(codes: Iterable[CodeType | None], method: str) -> Any:
    """The queue class whose `method` is one of these code objects, or None."""
    files = {code.co_filename for code in codes if code and code.co_name == method}
    modules = (sys.modules.get(name) for name in _QUEUES if files)
    return next((each.Queue for each in modules if each and each.__file__ in files), None)


class Loaders:
    def __init__(self) -> None:
        self.samples, self.busy = 0, 0.0
        self.has_queue = False
        """Whether the training thread takes its batches from a queue that the job itself fills."""
        self._iterators: list[weakref.ref[Any]] = []
        self._has_slack = False
        patching.when_imported("torch.utils.data.dataloader", self._hook)

    def _hook(self, module: ModuleType) -> None:
        patching.observe(module._MultiProcessingDataLoaderIter, "_reset", after=self._note)

    def _note(self, result: None, iterator: Any, *args: Any, **kwargs: Any) -> None:
        others = [each for each in self._iterators if each() not in (None, iterator)]
        self._iterators = [*others[-7:], weakref.ref(iterator)]

    def inspect_stack(self, innermost_first: Sequence[frames.FrameSnapshot]) -> bool:
        """If a stack that is in no phase waits on a queue, count such waits as loading data."""
        if not (queue := _queue_called((frame.f_code for frame in innermost_first[:3]), "get")):
            return False
        self.has_queue = True
        calls.time_method(queue, "get", tracker.DATA)
        return True

    def sample(self, training_thread: int) -> None:
        others = (
            codes for each, codes in frames.innermost_code().items() if each != training_thread
        )
        is_held_up = any(_queue_called(codes, "put") for codes in others)
        self._has_slack |= is_held_up
        shares = [share for each in self._iterators if (share := _busy_share(each())) is not None]
        if shares or self._has_slack:
            self.samples += 1
            self.busy += max(shares) if shares else not is_held_up


def _busy_share(iterator: Any) -> float | None:
    if iterator is None or iterator._shutdown or sys.platform == "darwin":  # macOS lacks `qsize`.
        return None
    in_hand = iterator._tasks_outstanding - iterator._data_queue.qsize()
    return float(min(max(in_hand / iterator._num_workers, 0), 1))

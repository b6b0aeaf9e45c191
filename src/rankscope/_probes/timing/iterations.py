"""The iterations of a loop that does not train: generation, evaluation or serving.

An iteration ends with a call of `generate`, or else of the model. Where a DataLoader feeds the
loop, only the first such call after each batch ends one. Iterations are timed as steps, until an
optimizer makes a real one.
"""

import linecache
import re
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable
from types import ModuleType
from typing import Any

from rankscope._base.errors import Guard
from rankscope._base.interpreter import frames, patching, stacks
from rankscope._probes.probe import Moment, Probe
from rankscope._probes.timing import tracker
from rankscope._probes.timing.backward import world_size
from rankscope._probes.timing.models import ModelFinder
from rankscope._probes.timing.steps import StepProbe
from rankscope._probes.timing.tracker import BETWEEN, STEP

# Another model becomes the loop's once it has been called this often without the first.
_REPLACE_AFTER, _MAX_MODELS = 32, 1024
# A few calls of a model are not yet a loop, whose stop would be a hang.
_LEAST_FOR_HANGS = 8
# A process that has made an optimizer probably evaluates before it trains.
_UNUSED_OPTIMIZER_S = 30.0
_SERVERS = ("/socketserver.py", "/asyncio/base_events.py", "/asyncio/runners.py", "grpc/_server.py")
_WAITS_FOR_INPUT = re.compile(r"\binput\(|\bstdin\b|\.(recv\w*|accept|_accept|poll|wait|acquire)\(")


class IterationProbe(Probe):
    name, counts = "iterations", "activity"

    def __init__(self, steps: StepProbe) -> None:
        self.count = 0
        self.first_at: float | None = None
        self._steps = steps
        self._finder: ModelFinder | None = None
        self._model = 0
        self._others: Counter[int] = Counter()
        self._iterator: Callable[[], object] = lambda: None
        self._has_new_batch = False
        self._optimizer_at: float | None = None
        self._idle_looks = 0
        self._ran_s = 0.0
        self._due: list[Callable[[], None]] = []
        self._is_scheduled = False

    def hook(self, finder: ModelFinder) -> None:
        self._finder = finder
        self._listen(True)
        patching.when_imported("torch.optim.optimizer", self._hook_optimizers)

    def _hook_optimizers(self, module: ModuleType) -> None:
        patching.observe(module.Optimizer, "__init__", after=self._note_optimizer)

    def _note_optimizer(self, *args: Any, **kwargs: Any) -> None:
        if self._optimizer_at is None and self._finder:
            self._optimizer_at = time.monotonic()
            self._listen(False)
            self._finder.give_up()

    def _listen(self, is_on: bool) -> None:
        current = tracker.current
        current.is_iterating = is_on
        change = set.add if is_on else set.discard
        change(current.on_batch, self._note_batch)
        change(current.after_forward, self._note_pass)

    def call_at_next(self, callback: Callable[[], None]) -> None:
        """Call back once, on the job's thread, at the end of the next step or iteration."""
        self._due.append(callback)
        if not self._is_scheduled:
            self._is_scheduled = True
            self._steps.call_at(self._steps.count + 1, self._after_step)

    def _after_step(self) -> None:
        self._is_scheduled = False
        self._run_due()

    def _run_due(self) -> None:
        for callback in [self._due.pop(0) for _ in range(len(self._due))]:
            with Guard("looking at the job between two steps"):
                callback()

    def _note_batch(self, iterator: Any, batch: Any) -> None:
        if self._iterator() is not iterator:
            self._iterator = weakref.ref(iterator)
        self._has_new_batch = True

    def _note_pass(self, model: Any) -> None:
        current = tracker.current
        if self._steps.count or (self._optimizer_at and current.backward_passes):
            self._listen(False)
        elif self._ends_iteration(id(model)):
            self.count += 1
            self.first_at = self.first_at or time.time()
            current.record(current.state | STEP)
            if self._due:
                self._run_due()

    def _ends_iteration(self, model: int) -> bool:
        has_new_batch, self._has_new_batch = self._has_new_batch, False
        if has_new_batch or self._iterator() is not None:
            return has_new_batch
        if self._model not in (0, model):
            self._others[model] += 1
            if self._others[model] < _REPLACE_AFTER and len(self._others) < _MAX_MODELS:
                return False
        self._model = model
        self._others.clear()
        return True

    def progress(self) -> int:
        return self.count + self._idle_looks if self.count >= _LEAST_FOR_HANGS else 0

    def read(self, moment: Moment) -> None:
        current = tracker.current
        if self._steps.count:
            return
        if self._optimizer_at and not (current.is_iterating or current.backward_passes):
            if not current.calls:
                self._optimizer_at = time.monotonic()
            self._listen(time.monotonic() - self._optimizer_at >= _UNUSED_OPTIMIZER_S)
        if self.count and moment.idle_s and current.state in BETWEEN:
            self._idle_looks += self._is_between_requests()

    def _is_between_requests(self) -> bool:
        """A server with nothing to do has not hung. Nor has a lone process that does other work."""
        stack = frames.places(stacks.training_thread())
        if not stack or any(file.endswith(_SERVERS) for file, _, _ in stack):
            return True
        if world_size() > 1:  # They may be waiting for it.
            return False
        ran_s, self._ran_s = self._ran_s, thread_times(stacks.training_thread())[0]
        file, _, line = stack[0]
        return ran_s != self._ran_s or bool(
            _WAITS_FOR_INPUT.search(linecache.getline(file, line or 0))
        )


def thread_times(thread: int | None) -> tuple[float, float]:
    """For how long the thread has run, and for how long it was ready to run but had no core."""
    native = next((t.native_id for t in threading.enumerate() if t.ident == thread), None)
    try:
        with open(f"/proc/self/task/{native}/schedstat", "rb", buffering=0) as file:
            ran_ns, waited_ns = file.read().split()[:2]
    except OSError:
        return 0.0, 0.0
    return int(ran_ns) / 1e9, int(waited_ns) / 1e9

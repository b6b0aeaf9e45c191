"""All that the job's thread does for timing: it notes the moment of each change of state."""

import gc
import itertools
import operator
import os
import sys
from collections import deque
from collections.abc import Callable
from functools import partial
from threading import get_ident
from time import perf_counter, perf_counter_ns
from types import CodeType

from rankscope._base.interpreter import dynamo

Mark = tuple[float, int]
"""A time, and a code: the state from then on, with flags."""

# States. The first five index `names.PHASES`.
DATA, FORWARD, BACKWARD, OPTIMIZER, OTHER, NO_GRAD, CHECKPOINT = range(7)
BETWEEN = (OTHER, OPTIMIZER)  # An optimizer's closure holds phases of its own.
WAITING = 8
STATE = 15
UPDATED = 16  # An optimizer has just returned.
EVALUATING = 32  # Between a step's first pass without gradients and its last.
FIXED = 64  # It has been interpreted already.
STEP = 128  # It ends a step.
SKIPPED = 256  # Times the number of steps that were not timed, of which it ends the last.

# Far more than come between two readings.
_MAX_QUEUED = 2**20


class Marks:
    """After torch's own work, each Python call and each lookup by name misses the caches.

    So the hooks that run in every step change the state themselves where nothing is unusual. They
    call an attribute through a local, since Python 3.11 looks up `self.note(...)` afresh each time.
    """

    def __init__(self) -> None:
        self.state = OTHER
        self.thread: int | None = None
        """The one that trains. None while nobody reads the marks."""
        self.queue: deque[float] = deque(maxlen=_MAX_QUEUED)
        """Times and codes in turn. Tuples that lasted would bring on garbage collections."""
        self.note: Callable[[Mark], None] = self.queue.extend
        self.loop: set[CodeType] = set()
        """The functions that led to the first backward pass."""
        self.calls = 0
        """How many batches have been drawn and passes begun."""
        self.stepped_in_graph = False
        """Set by compiled code, which can call nothing of ours. `settle` then counts that step."""
        self.settle: Callable[[int], None] = lambda coming: None
        self._collecting = deque([0], maxlen=1)
        self._collected_s = 0.0
        os.register_at_fork(after_in_child=self.stop)

    def stop(self) -> None:
        self.thread, self.state, self.note = None, OTHER, self.queue.extend
        self.queue.clear()

    @dynamo.never_compiled
    def enter(self, state: int) -> int | None:
        """Returns what to `leave` to, or None if this call is part of another phase."""
        if self.stepped_in_graph:
            dynamo.eagerly(self.settle, state)
        outer = self.state
        is_free = outer in BETWEEN or (outer == FORWARD and state == BACKWARD)
        if not is_free or get_ident() != self.thread:
            return None
        self.state, note = state, self.note
        note((perf_counter(), state))
        return outer

    @dynamo.never_compiled
    def enter_wait(self, _: int = WAITING) -> int | None:
        outer = self.state
        if outer & WAITING or not (get_ident() == self.thread or self.is_autograd_thread()):
            return None
        self.state, note = outer | WAITING, self.note
        note((perf_counter(), outer | WAITING))
        return outer

    @dynamo.never_compiled
    def leave(self, outer: int) -> None:
        self.state, note = outer, self.note
        note((perf_counter(), outer))

    @dynamo.never_compiled
    def is_autograd_thread(self) -> bool:
        """On a GPU, autograd's own thread runs the backward pass while the job's waits."""
        in_pass = self.state & ~WAITING in (BACKWARD, OPTIMIZER)
        return in_pass and sys.modules["torch"]._C._current_graph_task_id() != -1

    def time_collections(self) -> None:
        """With a callback made of builtins, as a signal's handler would run inside a Python one.

        What the handler raised there would be swallowed. `max` asks for a key twice, so that a
        collection reads the clock four times. Its duration is the third reading less the second.
        """
        signed = map(operator.mul, itertools.cycle((0, -1, 1, 0)), iter(perf_counter_ns, None))
        keys = map(bool, map(self._collecting.append, itertools.accumulate(signed)))
        gc.callbacks.append(partial(max, key=partial(next, keys)))

    def collected_s(self) -> float:
        if (total := self._collecting[0]) > 0:  # Negative while a collection runs.
            self._collected_s = total / 1e9
        return self._collected_s


current = Marks()

"""Which phase of a step the training thread is in, and a queue of its transitions between phases.

This is all that the job's thread does for timing. A transition is a time and a code, and the code
is the new state together with flags.
"""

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
from typing import Any

from rankscope._base.interpreter import dynamo

# The states. The first five are indexes into `names.PHASES`.
DATA, FORWARD, BACKWARD, OPTIMIZER, OTHER, NO_GRAD, CHECKPOINT = range(7)
# Another phase can begin only in these states. An optimizer's closure runs passes of its own.
BETWEEN = (OTHER, OPTIMIZER)

# The flags.
WAITING = 8  # The thread waits for other ranks.
STATE = 15  # The mask for a state together with `WAITING`.
UPDATED = 16  # An optimizer's `step` has just returned.
EVALUATING = 32  # The state lies between a step's first pass without gradients and its last.
FIXED = 64  # The splitter has interpreted this code already.
STEP = 128  # The transition ends a step.
SKIPPED = 256  # It is multiplied by the number of untimed steps that end with this transition.

# Far more than the job can queue between two reads.
MAX_QUEUED = 2**20


class Listeners(set[Callable[..., None]]):
    """Callbacks on the training thread. A probe adds its own only for the calls that it samples."""

    @dynamo.never_compiled
    def tell(self, *arguments: Any) -> None:
        for listener in tuple(self):
            dynamo.eagerly(listener, *arguments)


class PhaseTracker:
    def __init__(self) -> None:
        self.state = OTHER
        self.thread: int | None = None
        """The training thread. It is None while no probe reads the queue."""
        self.queue: deque[float] = deque(maxlen=MAX_QUEUED)
        """Time, code, time, code. Long-lived tuples would trigger the garbage collector."""
        self.on_transition: Callable[[float, int], None] | None = None
        self.on_batch = Listeners()
        """They get a loader's iterator, or a queue, and the batch that it has given."""
        self.before_forward, self.after_forward = Listeners(), Listeners()
        """They get the outermost module, and before the pass its `args` and `kwargs` too."""
        self.on_pass: Callable[[Any, Any, Any], None] | None = None
        """Like `before_forward`, for every pass. It is never compiled, and raises nothing."""
        self.before_backward = Listeners()
        """They get the roots of an outermost pass that accumulates gradients."""
        self.on_generated = Listeners()
        """They get the model, the arguments of its `generate`, and what that has returned."""
        self.is_iterating = False
        """The process does not seem to train, so calls of its model end iterations."""
        self.backward_passes = 0
        self.loop: set[CodeType] = set()
        """The training loop: the functions that were on the stack at the first backward pass."""
        self.calls = 0
        """How many batches have been drawn and passes begun."""
        self.stepped_in_graph = False
        """Compiled code sets this after an optimizer's step, as it cannot call our functions."""
        self.count_compiled_step: Callable[[int], None] = lambda next_state: None
        self._gc_total_ns = deque([0], maxlen=1)
        self._gc_s = 0.0
        os.register_at_fork(after_in_child=self.stop)

    def stop(self) -> None:
        self.thread, self.state, self.on_transition = None, OTHER, None
        self.queue.clear()

    @dynamo.never_compiled
    def record(self, code: int) -> None:
        now = perf_counter()
        self.queue.extend((now, code))
        if on_transition := self.on_transition:
            on_transition(now, code)

    @dynamo.never_compiled
    def switch(self, state: int) -> int:
        """Change the state, and return the previous one."""
        previous, self.state = self.state, state
        self.record(state)
        return previous

    @dynamo.never_compiled
    def enter(self, state: int) -> int | None:
        """Begin a phase. Returns the state to switch back to, or None if the call is not timed."""
        if self.stepped_in_graph:
            dynamo.eagerly(self.count_compiled_step, state)
        may_begin = self.state in BETWEEN or (self.state == FORWARD and state == BACKWARD)
        return self.switch(state) if may_begin and get_ident() == self.thread else None

    @dynamo.never_compiled
    def enter_wait(self) -> int | None:
        """Like `enter`, for a wait inside the current phase."""
        if self.state & WAITING or not self.on_training_thread():
            return None
        return self.switch(self.state | WAITING)

    @dynamo.never_compiled
    def on_training_thread(self) -> bool:
        """Autograd's own thread counts too, while it runs a backward pass for a GPU."""
        if get_ident() == self.thread:
            return True
        in_pass = self.state & ~WAITING in (BACKWARD, OPTIMIZER)
        return in_pass and sys.modules["torch"]._C._current_graph_task_id() != -1

    def time_garbage_collections(self) -> None:
        """Add a `gc` callback that is made only of builtins.

        A signal handler can run inside a Python callback, and `gc` would swallow what it raised.
        `max` calls its key once for each of the callback's two arguments, so one collection reads
        the clock four times. Its duration is the third reading minus the second.
        """
        signed = map(operator.mul, itertools.cycle((0, -1, 1, 0)), iter(perf_counter_ns, None))
        keys = map(bool, map(self._gc_total_ns.append, itertools.accumulate(signed)))
        gc.callbacks.append(partial(max, key=partial(next, keys)))

    def garbage_collection_s(self) -> float:
        if (total := self._gc_total_ns[0]) > 0:  # The total is negative during a collection.
            self._gc_s = total / 1e9
        return self._gc_s


current = PhaseTracker()

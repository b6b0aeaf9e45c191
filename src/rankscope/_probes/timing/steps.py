"""Counting optimizer steps, through torch's global step hooks."""

import functools
import sys
import weakref
from collections import Counter
from collections.abc import Callable
from sys import exc_info
from threading import get_ident
from time import perf_counter, time
from types import CodeType, ModuleType
from typing import Any

from rankscope._base.interpreter import dynamo, patching, stacks
from rankscope._instruments import cuda, prof
from rankscope._model.parts.progress import StepCount
from rankscope._probes.cuda_graphs import CudaGraphs
from rankscope._probes.probe import Moment, Probe
from rankscope._probes.timing import marks
from rankscope._probes.timing.marks import BACKWARD, OPTIMIZER, OTHER, STEP, UPDATED, WAITING

_FEATURE = "step times"
# The lead is replaced once some other update has come this often without it.
_PATIENCE = 32
_MAX_OTHERS = 2**16


def _first_parameter(optimizer: Any) -> Any:
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            return parameter
    return None


@dynamo.never_compiled
def error_id(error: BaseException | None) -> object:
    """Identifies an exception without holding it, which would hold its frames' tensors."""
    trace = None if error is None else error.__traceback__
    return trace and (id(error), trace.tb_lasti)


class Steps(Probe):
    """A step ends with each update of the lead: the first parameter that was ever updated.

    One step can call `step` many times: on several optimizers, on one for each parameter, or, under
    DeepSpeed, on the same one with another group of parameters each time.
    """

    name, counts = "steps", "training"

    def __init__(self, graphs: CudaGraphs) -> None:
        self.count = 0
        self.first_at: float | None = None
        self.callers: dict[CodeType, int] = {}
        """The code that led to the lead's first update, and the offset in each."""
        self.survived: object = None
        """The `error_id` of the exception in whose handler the latest step was taken."""
        self.on_lead: list[Callable[[Any], None]] = []
        self._graphs, self._marks, self._usage = graphs, marks.current, cuda.usage
        self._lead: Callable[[], object] = lambda: None
        self._lead_id = 0
        self._others: Counter[int] = Counter()
        self._is_updating = False
        self._updates, self._outer = 0, OTHER

    def hook(self) -> None:
        marks.current.settle = self._settle
        self._graphs.on_replayed_step = lambda: dynamo.eagerly(self._end_step, 0)
        patching.when_imported("torch.optim.optimizer", self._hook_optimizers)
        patching.when_imported("torch.amp.grad_scaler", self._hook_scaler)

    def progress(self) -> int:
        return self.count + marks.current.stepped_in_graph

    def read(self, moment: Moment) -> StepCount:
        return StepCount(self.progress())

    def _hook_optimizers(self, module: ModuleType) -> None:
        if register := patching.find(module, "register_optimizer_step_post_hook", _FEATURE):
            register(self._after_hook)
            module.register_optimizer_step_pre_hook(self._before_update)

    def _hook_scaler(self, module: ModuleType) -> None:
        """A step that it skips, after an overflow, took its time like any other."""
        if not (maybe_step := patching.find(module.GradScaler, "_maybe_opt_step", "skipped steps")):
            return

        @dynamo.never_compiled
        def wrapper(scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            if prof.compiling():
                return maybe_step(scaler, optimizer, *args, **kwargs)
            updates = self._updates
            try:
                result = maybe_step(scaler, optimizer, *args, **kwargs)
            except BaseException as error:
                patching.set_traceback(error, error.__traceback__ and error.__traceback__.tb_next)
                raise
            if updates == self._updates and not self._marks.stepped_in_graph:
                dynamo.eagerly(self._count_skipped, optimizer)
            return result

        module.GradScaler._maybe_opt_step = functools.update_wrapper(wrapper, maybe_step)

    def _count_skipped(self, optimizer: Any) -> None:
        self._before_update()
        self._after_update(optimizer)

    @dynamo.never_compiled
    def _before_update(self, *_: Any) -> None:
        if prof.compiling():
            return
        current, self._is_updating = self._marks, True
        if current.stepped_in_graph:
            dynamo.eagerly(self._settle, OPTIMIZER)
        if current.state != OPTIMIZER and (
            current.thread == get_ident() or current.is_autograd_thread()
        ):
            self._outer, current.state, note = current.state, OPTIMIZER, current.note
            note((perf_counter(), OPTIMIZER))

    @dynamo.never_compiled
    def _after_hook(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        current = self._marks
        if prof.compiling():
            current.stepped_in_graph = True  # A constant, which needs no guard.
            return
        try:
            is_lead = id(optimizer.param_groups[0]["params"][0]) == self._lead_id
        except (AttributeError, LookupError, TypeError):
            is_lead = False
        lead = self._lead
        is_alone = is_lead and self._is_updating and not self._others and lead() is optimizer
        is_timed = current.state == OPTIMIZER and current.thread == get_ident()
        # The usual step, with no further call: after a step's work, each one misses the caches.
        is_usual = is_alone and is_timed and self.first_at and not exc_info()[0]
        if is_usual and not self._usage.captures:
            self._is_updating, current.state, note = False, self._outer, current.note
            self.survived = None
            self._updates += 1
            self.count += 1
            note((perf_counter(), self._outer & ~WAITING | UPDATED | STEP))
        else:
            dynamo.eagerly(self._after_update, optimizer)

    def _after_update(self, optimizer: Any) -> None:
        # A subclass that calls its parent's `step` returns twice.
        was_updating, self._is_updating = self._is_updating, False
        current = marks.current
        self._updates += 1
        if is_timed := current.thread == get_ident() or current.is_autograd_thread():
            current.state = self._outer if current.state == OPTIMIZER else current.state
        is_step = was_updating and self._leads(optimizer)
        if is_step and not cuda.usage.captures:
            self._end_step(UPDATED)
            return
        if is_step:
            self._graphs.take_step()
        if is_timed:
            current.note((perf_counter(), current.state | UPDATED))

    def _leads(self, optimizer: Any) -> bool:
        parameter = _first_parameter(optimizer)
        key = id(parameter)
        if key != self._lead_id or self._lead() is None:
            self._others[key] += 1
            is_overdue = self._others[key] >= _PATIENCE or len(self._others) > _MAX_OTHERS
            if self._lead() is not None and not is_overdue:
                return False
            self.count += self._others[key] - 1
            self._take_lead(optimizer, parameter)
        if self._others:
            self._others.clear()
        return True

    def _take_lead(self, optimizer: Any, parameter: Any) -> None:
        self._lead, self._lead_id = weakref.ref(optimizer), id(parameter)
        self.callers = {frame.f_code: frame.f_lasti for frame in stacks.walk(sys._getframe())}
        current = marks.current
        if current.thread not in (None, get_ident()) and not current.is_autograd_thread():
            current.thread, current.state = get_ident(), OTHER
        for tell in self.on_lead:
            tell(parameter)

    def _settle(self, coming: int) -> None:
        """If a backward pass comes next, the forward pass was compiled too, and both are other."""
        marks.current.stepped_in_graph = False
        self._end_step(0 if coming == BACKWARD else UPDATED)

    def _end_step(self, flags: int) -> None:
        current = marks.current
        self.count += 1
        self.first_at = self.first_at or time()
        self.survived = error_id(exc_info()[1])
        if current.thread == get_ident() or current.is_autograd_thread():
            current.note((perf_counter(), current.state & ~WAITING | flags | STEP))

"""Counting optimizer steps, through torch's global step hooks."""

import functools
import heapq
import itertools
import sys
import weakref
from collections import Counter
from collections.abc import Callable
from sys import exc_info
from threading import get_ident
from time import time
from types import CodeType, ModuleType
from typing import Any

from rankscope._base.errors import Guard
from rankscope._base.interpreter import dynamo, patching, stacks
from rankscope._instruments import accelerator, prof
from rankscope._model.parts.progress import Numbering, StepCount
from rankscope._probes.cuda_graphs import CudaGraphProbe
from rankscope._probes.probe import Moment, Probe
from rankscope._probes.timing import tracker
from rankscope._probes.timing.tracker import BACKWARD, OPTIMIZER, OTHER, STEP, UPDATED, WAITING
from rankscope._probes.training import numbers
from rankscope._probes.training.checkpoints import CheckpointProbe
from rankscope._probes.training.restored import RestoredStates
from rankscope._probes.training.trials import Trials, version_of
from rankscope._telemetry import runtime
from rankscope._telemetry.value_log import step_clock

_FEATURE = "step times"
# The reference parameter is replaced once another has been updated this often without it.
_REPLACE_AFTER = 32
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


class StepProbe(Probe):
    """A step ends with each update of the reference parameter, which is the first one updated.

    One step can call `step` many times: on several optimizers, on one for each parameter, or, under
    DeepSpeed, on the same one with another group of parameters each time.
    """

    name, counts = "steps", "training"

    def __init__(self, graphs: CudaGraphProbe) -> None:
        self.count = 0
        self.first_at: float | None = None
        self.callers: dict[CodeType, int] = {}
        """The functions on the stack at the reference's first update, with their instructions."""
        self.survived: object = None
        """The `error_id` of the exception that was being handled during the latest step, if any."""
        self.on_reference: list[Callable[[Any], None]] = []
        """Each is called with the parameter that becomes the reference."""
        self.on_trial: list[Callable[[int], None]] = []
        """Each is called with the count of a trial's first step, before that step's update."""
        self._numbers, self._trials = numbers.StepNumbers(), Trials()
        self._restored = RestoredStates(self.progress, self.call_at, self._numbers.resume)
        self.checkpoints = CheckpointProbe(self._numbers, self.progress, self.call_at)
        self._graphs = graphs
        self._reference: Callable[[], object] = lambda: None
        self._reference_id = 0
        self._others: Counter[int] = Counter()
        self._is_updating = False
        self._updates, self._outer = 0, OTHER
        self._scheduled: list[tuple[int, int, Callable[[], None]]] = []
        self._order = itertools.count()

    def hook(self) -> None:
        tracker.current.count_compiled_step = self._count_compiled_step
        self._graphs.on_replayed_step = lambda: dynamo.eagerly(self._end_step, 0)
        patching.when_imported("torch.optim.optimizer", self._hook_optimizers)
        patching.when_imported("torch.amp.grad_scaler", self._hook_scaler)
        patching.when_imported("torch.nn.parallel.distributed", self._hook_ddp)
        patching.when_imported("deepspeed.runtime.engine", self._hook_deepspeed)
        numbers.on_trainer_start.append(self._on_trainer_start)
        step_clock.on_given = self._on_given_step
        self._restored.hook()

    @property
    def numbering(self) -> Numbering:
        return self._numbers.numbering

    @property
    def trial(self) -> int:
        return self._numbers.latest.trial

    def progress(self) -> int:
        return self.count + tracker.current.stepped_in_graph

    def call_at(self, count: int, callback: Callable[[], None]) -> None:
        """Call back once, between two steps, as soon as `count` steps are done.

        Any thread may ask. The callback runs on the training thread, with the compiler off, and
        never during a graph's capture.
        """
        heapq.heappush(self._scheduled, (count, next(self._order), callback))

    def read(self, moment: Moment) -> StepCount:
        if pipeline := runtime.started():
            self._numbers.export(pipeline, self.progress())
        return StepCount(self.progress(), self.numbering)

    def _hook_optimizers(self, module: ModuleType) -> None:
        if register := patching.find(module, "register_optimizer_step_post_hook", _FEATURE):
            register(self._after_hook)
            module.register_optimizer_step_pre_hook(self._before_update)
            patching.observe(module.Optimizer, "__init__", after=self._on_new_optimizer)

    def _on_new_optimizer(self, result: None, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        self._trials.note_made(optimizer, self.progress())

    def _hook_ddp(self, module: ModuleType) -> None:
        """Wrapping a model again, as after unfreezing a part, rewrites its weights unchanged."""

        def on_wrapped(*args: Any, **kwargs: Any) -> None:
            self._trials.last_update = None

        patching.observe(module.DistributedDataParallel, "__init__", after=on_wrapped)

    def _hook_deepspeed(self, module: ModuleType) -> None:
        def on_loaded(result: Any, engine: Any, *args: Any, **kwargs: Any) -> None:
            if result and result[0] and engine.global_steps:
                self._on_trainer_start(engine.global_steps)

        patching.observe(module.DeepSpeedEngine, "load_checkpoint", after=on_loaded)

    def _on_trainer_start(self, step: int) -> None:
        count = self.progress()
        if not step and count > self._trials.model.first_count:
            self._trials.begin(count)
            self._numbers.begin_trial(count, time())
            self._tell_of_trial()
        self._numbers.resume(count, step, "trainer")

    def _on_given_step(self, step: int) -> None:
        if (count := step_clock.count) is not None:
            self._numbers.note_given(count, step)

    def _meet(self, optimizer: Any) -> None:
        """The optimizer that is about to update is new to this trial, or has loaded a state."""
        trials, count = self._trials, self.count
        self._restored.waiting_ids.discard(id(optimizer))
        is_restored = optimizer in self._restored.waiting
        is_new = id(optimizer) not in trials.model.optimizers
        if is_new and (change := trials.meet(optimizer, count, is_restored, not self._reference())):
            if change.left_at is None:
                self._numbers.begin_trial(count, trials.made_at(optimizer, count) or time())
            else:
                self._numbers.return_to_trial(count, change.left_at, change.was_brief)
            self._tell_of_trial()
        if is_restored:
            # In mid-trial, a state may just have been moved to another device and back.
            is_early = count - trials.model.first_count <= 1  # DCP takes a step to make a state.
            is_main = self._reference() in (None, optimizer) or (is_new and not is_early)
            is_resume = is_early or trials.were_weights_replaced(optimizer)
            self._restored.take(optimizer, is_main and is_resume)

    def _tell_of_trial(self) -> None:
        self._reference = lambda: None
        self._others.clear()
        for tell in self.on_trial:
            with Guard("starting a new trial"):
                tell(self.progress())

    def _hook_scaler(self, module: ModuleType) -> None:
        """Count a step that the scaler skips after an overflow, as it took its time too."""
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
            if updates == self._updates and not tracker.current.stepped_in_graph:
                dynamo.eagerly(self._count_skipped, optimizer)
            return result

        module.GradScaler._maybe_opt_step = functools.update_wrapper(wrapper, maybe_step)

    def _count_skipped(self, optimizer: Any) -> None:
        self._before_update(optimizer)
        self._after_update(optimizer)

    @dynamo.never_compiled
    def _before_update(self, optimizer: Any, *_: Any) -> None:
        if prof.compiling():
            return
        current, self._is_updating = tracker.current, True
        if current.stepped_in_graph:
            dynamo.eagerly(self._count_compiled_step, OPTIMIZER)
        key = id(optimizer)
        if key not in self._trials.model.optimizers or key in self._restored.waiting_ids:
            dynamo.eagerly(self._meet, optimizer)
        if current.state != OPTIMIZER and current.on_training_thread():
            self._outer = current.switch(OPTIMIZER)

    @dynamo.never_compiled
    def _after_hook(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if prof.compiling():
            tracker.current.stepped_in_graph = True  # Storing a constant adds no dynamo guard.
        else:
            dynamo.eagerly(self._after_update, optimizer)

    def _after_update(self, optimizer: Any) -> None:
        # This runs twice for a subclass that calls its parent's `step`.
        was_updating, self._is_updating = self._is_updating, False
        current = tracker.current
        self._updates += 1
        if self._trials.unrecorded:
            self._trials.record_versions()
        if is_timed := current.on_training_thread():
            current.state = self._outer if current.state == OPTIMIZER else current.state
        is_step = was_updating and self._ends_step(optimizer)
        if is_step and not accelerator.usage.captures:
            self._end_step(UPDATED)
            return
        if is_step:
            self._graphs.note_captured_step()
        if is_timed:
            current.record(current.state | UPDATED)

    def _ends_step(self, optimizer: Any) -> bool:
        parameter = _first_parameter(optimizer)
        key = id(parameter)
        if key != self._reference_id or self._reference() is None:
            self._others[key] += 1
            is_overdue = self._others[key] >= _REPLACE_AFTER or len(self._others) > _MAX_OTHERS
            if self._reference() is not None and not is_overdue:
                return False
            self.count += self._others[key] - 1
            self._set_reference(optimizer, parameter)
        self._others.clear()
        self._trials.last_update = key, version_of(parameter)
        return True

    def _set_reference(self, optimizer: Any, parameter: Any) -> None:
        self._reference, self._reference_id = weakref.ref(optimizer), id(parameter)
        self.callers = {frame.f_code: frame.f_lasti for frame in stacks.walk(sys._getframe())}
        current = tracker.current
        if current.thread is not None and not current.on_training_thread():
            current.thread, current.state = get_ident(), OTHER
        for tell in self.on_reference:
            tell(parameter)

    def _count_compiled_step(self, next_state: int) -> None:
        """If a backward pass follows, the forward pass was compiled too. Both count as `other`."""
        tracker.current.stepped_in_graph = False
        self._end_step(0 if next_state == BACKWARD else UPDATED)

    def _end_step(self, flags: int) -> None:
        current = tracker.current
        step_clock.count = self.count
        self.count += 1
        self.first_at = self.first_at or time()
        self.survived = error_id(exc_info()[1])
        if current.on_training_thread():
            current.record(current.state & ~WAITING | flags | STEP)
        if self._scheduled and self._scheduled[0][0] <= self.count:
            self._run_scheduled()

    def _run_scheduled(self) -> None:
        due = []
        while self._scheduled and self._scheduled[0][0] <= self.count:
            due.append(heapq.heappop(self._scheduled)[2])
        for callback in due:
            with Guard("looking at the job between two steps"):
                callback()

"""The probe that reads the tracker's queue, exports each step and reports the rank's pace."""

import math
import re
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any

from rankscope._base import names
from rankscope._base.interpreter import dynamo, frames, stacks
from rankscope._base.settings import is_enabled as is_turned_on
from rankscope._instruments import accelerator
from rankscope._model.parts.timing import SlowerSteps, Timing
from rankscope._probes.probe import Moment, Probe
from rankscope._probes.timing import calls, tracker
from rankscope._probes.timing.clock import StepClock
from rankscope._probes.timing.compilations import CompileProbe
from rankscope._probes.timing.device import DeviceTransitions
from rankscope._probes.timing.export import StepExport
from rankscope._probes.timing.forward import ForwardHooks
from rankscope._probes.timing.gaps import Gaps, computes_loss
from rankscope._probes.timing.iterations import IterationProbe, thread_times
from rankscope._probes.timing.loaders import Loaders
from rankscope._probes.timing.models import ModelFinder
from rankscope._probes.timing.pace import SampledTotals
from rankscope._probes.timing.split import StepGroup, StepSplitter
from rankscope._probes.timing.step_log import StepLog
from rankscope._probes.timing.steps import StepProbe
from rankscope._probes.timing.tracker import BETWEEN, MAX_QUEUED
from rankscope._telemetry import runtime
from rankscope._telemetry.pipeline import Pipeline

# How many frequent samples are taken at the start, and again after the first step or a new find.
_FIRST_SAMPLES, _MORE_SAMPLES = 400, 30
# A worker that seems to stand still may be running a model that has not been found yet.
_STILL_S, _SEARCH_S, _STILL_SAMPLES = 0.8, 10.0, 50
_DENSE_S, _YOUNG_LOADER_S, _LOADER_S = 0.01, 0.025, 0.1
_WARM_UP_STEPS = 3
_SAVES = re.compile(r"(^|\.)(_?(save|write)\w*(checkpoint|ckpt|state|model)\w*|save|checkpoint)$")


class PhaseProbe(Probe):
    name = "phases"

    def __init__(
        self,
        steps: StepProbe,
        spent_by_function: Callable[[], dict[str, float]],
        waits_on_device: Callable[[], bool],
        is_enabled: bool,
    ) -> None:
        """Without `is_enabled`, nothing is wrapped, and only whole steps are timed."""
        self._steps, self._spent_by_function = steps, spent_by_function
        self._waits_on_device, self._is_enabled = waits_on_device, is_enabled
        dynamo.watch_for_import()
        self.upstream: Callable[[], int | None] = lambda: None
        self.has_transfers: Callable[[], int] = int
        self.is_on_host = True
        self.iterations, self.compilations = IterationProbe(steps), CompileProbe()
        self.on_steps: list[Callable[[StepGroup], None]] = []
        """Each is called, on one of our threads, with the steps that the host has timed."""
        self.on_restart: list[Callable[[bool], None]] = []
        """Each is called when training follows iterations, and with True at a new trial."""
        self._sees_compiler = is_enabled and is_turned_on(CompileProbe.name)
        self._restarts: deque[int | None] = deque()
        """The count at which a trial has begun, or None where training has followed iterations."""
        self._device: StepClock | None = None
        self._gaps = Gaps()
        self._host = self._host_clock()
        steps.on_trial.append(self._restarts.append)
        if is_enabled:
            self._forward, self._loaders = ForwardHooks(), Loaders()
            calls.time_calls(calls.ON_HOST)
            tracker.current.time_garbage_collections()
            steps.on_reference.append(self._note_reference)
            if is_turned_on(IterationProbe.name) and is_turned_on(StepProbe.name):
                self.iterations.hook(ModelFinder(self._forward))
                tracker.current.after_forward.add(self._note_model)

    def _host_clock(self) -> StepClock:
        splitter = StepSplitter(self._gaps)
        return StepClock(tracker.current.queue, self._counters, splitter, self._compiling_s)

    def _compiling_s(self, group: StepGroup, first_count: int) -> float:
        if self._sees_compiler:
            self.compilations.poll(self._first_step_at)
        return self.compilations.settle(group.times, len(group.states), first_count)

    def _note_reference(self, parameter: Any) -> None:
        if self.iterations.count:
            self.iterations.count, self._device = 0, None
            tracker.current.queue, tracker.current.on_transition = deque(maxlen=MAX_QUEUED), None
            self._restarts.append(None)
        self.note_tensors([parameter])

    def _note_model(self, model: Any) -> None:
        """With no loss and no optimizer, only the model shows which device the job uses."""
        tracker.current.after_forward.discard(self._note_model)
        if tracker.current.is_iterating and isinstance(model, sys.modules["torch"].nn.Module):
            self.note_tensors(list(islice(model.parameters(), 1)))

    def steps_done(self) -> int:
        return self._steps.progress() or self.iterations.count

    @property
    def timed_steps(self) -> int:
        return self._host.count - 1

    @property
    def _first_step_at(self) -> float | None:
        return self._steps.first_at or self.iterations.first_at

    def slowdown(self) -> SlowerSteps | None:
        """Iterations are left out, as they vary with the prompts and with the demand."""
        return None if self.iterations.count else (self._device or self._host).pace.trend.slowdown()

    def attach(self) -> None:
        """Start timing in the rank's process, which can be a fork of the probe's maker."""
        self._lock = threading.RLock()
        self._dense, self._has_stepped = _FIRST_SAMPLES, False
        tracker.current.thread = stacks.training_thread()

    def on_backward(self, tensors: Sequence[Any], step: int) -> None:
        self.note_tensors(tensors)

    def note_tensors(self, tensors: Sequence[Any]) -> None:
        """Learn from a loss or a parameter which device trains. Runs on the job's thread."""
        is_known = self._device or not self._is_enabled
        if is_known or not tensors or getattr(tensors[0], "is_cpu", True):
            return
        self.is_on_host = False
        if accelerator.holds(tensors[0]) and tracker.current.thread:
            queue = DeviceTransitions(tensors[0].get_device()).queue
            self._device = StepClock(queue, self._counters, StepSplitter(self._gaps, is_host=False))

    def sample_interval(self) -> float:
        if not self._may_train():
            return math.inf
        if self._dense > 0:
            return _DENSE_S
        if self._loaders.samples:
            return _YOUNG_LOADER_S if (self._device or self._host).pace.is_young else _LOADER_S
        return math.inf

    def _may_train(self) -> bool:
        """Making an optimizer imports dynamo, so a process without it is not training yet."""
        return self._is_enabled and ("torch._dynamo" in sys.modules or bool(self.iterations.count))

    def sample(self) -> None:
        if not self._may_train():
            return
        current = tracker.current
        self._loaders.sample(thread := current.thread or 0)
        self._dense -= 1
        if self.steps_done() and not self._has_stepped:
            self._dense, self._has_stepped = _MORE_SAMPLES, True
        if (before := current.state) not in BETWEEN:
            return
        now, stack = time.perf_counter(), frames.stack(thread)
        if before == current.state:
            self._gaps.note_sample(now, computes_loss(stack, current.loop))
            is_new = self._forward.inspect_stack(thread, stack[::-1])
            if is_new or (self._steps.count and self._loaders.inspect_stack(stack)):
                self._dense = max(self._dense, _MORE_SAMPLES)

    def read(self, moment: Moment) -> Timing | None:
        if pipeline := runtime.started():
            pipeline.attachment(self._export_totals_with)
        self._advance()
        if self._is_enabled and tracker.current.state in BETWEEN and moment.idle_s >= _STILL_S:
            self._forward.wrap_inner()
            self._dense = max(self._dense, _STILL_SAMPLES * (moment.idle_s < _SEARCH_S))
        if pipeline and moment.ending:  # `watch()` detaches the probes before its last flush.
            self._export_totals(pipeline)
        if not (self._is_enabled and (self.steps_done() or self._host.pace.steps)):
            return None
        # The host's times cannot be compared if it runs ahead of a device, and blocks at random.
        is_fair = self._device or (self.is_on_host and not self._waits_on_device())
        with self._lock:
            pace = (self._device or self._host).pace
            return Timing(
                first_step_at=self._first_step_at,
                training_s=round(self._host.training_s, 3),
                checkpoint_s=round(self._checkpoint_s(), 3),
                stretches=pace.stretches() if is_fair else {},
                has_queue=self._loaders.has_queue,
                upstream=self.upstream(),
                passes=pace.passes,
                slowdown=self.slowdown(),
                iterations=self.iterations.count,
                compile_s=round(self.compilations.total_s, 3),
                startup_compile_s=round(self.compilations.startup_s, 3),
            )

    def _export_totals_with(self, pipeline: Pipeline) -> None:
        pipeline.before_collect.append(lambda pace: self._export_totals(pipeline))

    def _export_totals(self, pipeline: Pipeline) -> None:
        if not ((count := self.steps_done()) and tracker.current.thread):
            return
        with self._lock:
            self._restart()
            export, compiled = pipeline.attachment(StepExport), self.compilations
            first_at = self._first_step_at or time.time()
            export.totals(first_at, count, self._host.training_s, self._checkpoint_s())
            export.total(names.COMPILE_TIME, "s", compiled.startup_s, "startup")
            export.total(names.COMPILE_TIME, "s", compiled.total_s - compiled.startup_s, "training")
            export.total(names.RECOMPILATIONS, "{compilation}", compiled.recompilations)

    def _restart(self) -> None:
        while self._restarts:
            if (count := self._restarts.popleft()) is None:
                self._host, self.compilations.startup_s = (
                    self._host_clock(),
                    self.compilations.total_s,
                )
                if pipeline := runtime.started():
                    pipeline.attachment(StepExport).restart()
            for clock in filter(None, (self._host, self._device)):
                clock.trial_start = count
            self.compilations.forget()
            for tell in self.on_restart:
                tell(count is not None)

    def _counters(self) -> SampledTotals:
        if not self._is_enabled:
            return SampledTotals(time.perf_counter(), 0.0, 0.0, 0, 0.0, {})
        return SampledTotals(
            time.perf_counter(),
            tracker.current.garbage_collection_s(),
            thread_times(tracker.current.thread)[1],
            self._loaders.samples,
            self._loaders.busy,
            self._spent_by_function(),
        )

    def _checkpoint_s(self) -> float:
        """The largest total, not the sum: a `@prof` function that saves may wrap a timed call."""
        named = [s for name, s in self._spent_by_function().items() if _SAVES.search(name)]
        return max([self._host.splitter.checkpoint_s, *named])

    def _advance(self) -> None:
        if not tracker.current.thread:
            return
        with self._lock:
            self._restart()
            if self._sees_compiler:
                self.compilations.poll(self._first_step_at)
            pipeline = runtime.started()
            for name, clock in (("host", self._host), ("device", self._device)):
                if clock is None:
                    continue
                if self._is_enabled and self._forward.in_compiled_function:
                    clock.splitter.guesses = sys.maxsize
                clock.splitter.is_training = bool(self._steps.count)
                for group in clock.advance():
                    for tell in self.on_steps if clock is self._host else ():
                        tell(group)
                    if pipeline:
                        self._export_group(pipeline, group, name)

    def _export_group(self, pipeline: Pipeline, group: StepGroup, clock: str) -> None:
        export, count = pipeline.attachment(StepExport), self._host.count
        if self._is_enabled:
            export.phases(group, clock)
        if clock == "host":
            export.durations(group)
            pipeline.attachment(StepLog).add(group, count, self._is_enabled)
            if self._is_enabled and count > _WARM_UP_STEPS:
                export.sample(group, self._steps.numbering.number(count), self._host.pauses.usual_s)

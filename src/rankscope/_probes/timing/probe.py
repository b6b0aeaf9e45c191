"""The probe that reads the tracker's queue, exports each step and reports the rank's pace."""

import math
import re
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rankscope._base.interpreter import dynamo, frames, stacks
from rankscope._base.records import take
from rankscope._base.system.threads import Pacer
from rankscope._instruments import accelerator
from rankscope._model.parts.timing import Timing
from rankscope._probes.probe import Moment, Probe
from rankscope._probes.timing import calls, tracker
from rankscope._probes.timing.device import DeviceTransitions
from rankscope._probes.timing.export import StepExport
from rankscope._probes.timing.forward import ForwardHooks
from rankscope._probes.timing.gaps import Gaps, computes_loss
from rankscope._probes.timing.loaders import Loaders
from rankscope._probes.timing.pace import RecentSteps, SampledTotals
from rankscope._probes.timing.pauses import Pauses
from rankscope._probes.timing.split import StepGroup, StepSplitter
from rankscope._probes.timing.steps import StepProbe
from rankscope._probes.timing.tracker import BETWEEN
from rankscope._telemetry import runtime
from rankscope._telemetry.pipeline import Pipeline

# How many frequent samples are taken at the start, and again after the first step or a new find.
_FIRST_SAMPLES, _MORE_SAMPLES = 400, 30
# A worker that seems to stand still may be running a model that has not been found yet.
_STILL_S, _SEARCH_S, _STILL_SAMPLES = 0.8, 10.0, 50
_DENSE_S, _YOUNG_LOADER_S, _LOADER_S = 0.01, 0.025, 0.1
_AT_ONCE = 4096
_WARM_UP_STEPS = 3
_SAVES = re.compile(r"(^|\.)(_?(save|write)\w*(checkpoint|ckpt|state|model)\w*|save|checkpoint)$")


def _cpu_wait_s(thread: int | None) -> float:
    """The total time for which the thread was ready to run but had no core."""
    native = next((t.native_id for t in threading.enumerate() if t.ident == thread), None)
    try:
        with open(f"/proc/self/task/{native}/schedstat", "rb", buffering=0) as file:
            return int(file.read().split()[1]) / 1e9
    except OSError:
        return 0.0


class _Clock:
    """The steps as one clock measures them, either the host's or the device's."""

    def __init__(
        self, queue: deque[float], read: Callable[[], SampledTotals], splitter: StepSplitter
    ) -> None:
        self.splitter, self.pauses, self.pace = splitter, Pauses(), RecentSteps(read)
        self.training_s, self._yield_gil = 0.0, Pacer()
        self._queue, self._read, self._has_stepped = queue, read, False
        self._collected_s = self._collected_lately = 0.0

    def advance(self) -> Iterator[StepGroup]:
        queued = take(self._queue, len(self._queue))
        collected_s = tracker.current.garbage_collection_s()
        collecting_s = collected_s - self._collected_s  # It fell roughly within these steps.
        for start in range(0, len(queued), _AT_ONCE):
            for group in self.splitter.split(queued[start : start + _AT_ONCE]):
                if group.is_real and not self._has_stepped:
                    self._has_stepped = True  # What came before the first real step is forgotten.
                    self.pauses, self.pace = Pauses(), RecentSteps(self._read)
                pause_s, training_s = self.pauses.judge(group, collecting_s)
                self.pace.add(group, pause_s)
                self._collected_s = self._collected_lately
                if group.is_real:
                    self.training_s += training_s
                    yield group
            self._yield_gil()
        self._collected_lately = collected_s
        self.pace.close_window()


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
        self._is_on_host = True
        self._device: _Clock | None = None
        self._gaps = Gaps()
        self._host = _Clock(tracker.current.queue, self._counters, StepSplitter(self._gaps))
        if is_enabled:
            self._forward, self._loaders = ForwardHooks(), Loaders()
            calls.time_calls(calls.ON_HOST)
            tracker.current.time_garbage_collections()
            steps.on_reference.append(lambda parameter: self.note_tensors([parameter]))

    def attach(self) -> None:
        """Start timing in the rank's process, which can be a fork of the probe's maker."""
        self._lock = threading.RLock()
        self._dense, self._has_stepped = _FIRST_SAMPLES, False
        self._timed = 0
        tracker.current.thread = stacks.training_thread()

    def on_backward(self, tensors: Sequence[Any], step: int) -> None:
        self.note_tensors(tensors)

    def note_tensors(self, tensors: Sequence[Any]) -> None:
        """Learn from a loss or a parameter which device trains. Runs on the job's thread."""
        is_known = self._device or not self._is_enabled
        if is_known or not tensors or getattr(tensors[0], "is_cpu", True):
            return
        self._is_on_host = False
        if accelerator.holds(tensors[0]) and tracker.current.thread:
            queue = DeviceTransitions(tensors[0].get_device()).queue
            self._device = _Clock(queue, self._counters, StepSplitter(self._gaps, is_host=False))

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
        return self._is_enabled and "torch._dynamo" in sys.modules

    def sample(self) -> None:
        if not self._may_train():
            return
        current = tracker.current
        self._loaders.sample(thread := current.thread or 0)
        self._dense -= 1
        if self._steps.count and not self._has_stepped:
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
        if not (self._is_enabled and (self._steps.count or self._host.pace.steps)):
            return None
        # The host's times cannot be compared if it runs ahead of a device, and blocks at random.
        is_fair = self._device or (self._is_on_host and not self._waits_on_device())
        with self._lock:
            pace = (self._device or self._host).pace
            return Timing(
                first_step_at=self._steps.first_at,
                training_s=round(self._host.training_s, 3),
                checkpoint_s=round(self._checkpoint_s(), 3),
                stretches=pace.stretches() if is_fair else {},
                has_queue=self._loaders.has_queue,
                upstream=self.upstream(),
                passes=pace.passes,
                slowdown=pace.trend.slowdown(),
            )

    def _export_totals_with(self, pipeline: Pipeline) -> None:
        pipeline.before_collect.append(lambda pace: self._export_totals(pipeline))

    def _export_totals(self, pipeline: Pipeline) -> None:
        if (count := self._steps.progress()) and tracker.current.thread:
            with self._lock:
                first_at = self._steps.first_at or time.time()
                totals = count, self._host.training_s, self._checkpoint_s()
                pipeline.attachment(StepExport).totals(first_at, *totals)

    def _counters(self) -> SampledTotals:
        if not self._is_enabled:
            return SampledTotals(time.perf_counter(), 0.0, 0.0, 0, 0.0, {})
        return SampledTotals(
            time.perf_counter(),
            tracker.current.garbage_collection_s(),
            _cpu_wait_s(tracker.current.thread),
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
            pipeline = runtime.started()
            export = pipeline.attachment(StepExport) if pipeline else None
            for name, clock in (("host", self._host), ("device", self._device)):
                if clock and self._is_enabled and self._forward.in_compiled_function:
                    clock.splitter.guesses = sys.maxsize
                for group in clock.advance() if clock else ():
                    if export:
                        self._export_group(export, group, name)

    def _export_group(self, export: StepExport, group: StepGroup, clock: str) -> None:
        if self._is_enabled:
            export.phases(group, clock)
        if clock == "host":
            export.durations(group)
            if self._is_enabled and self._timed >= _WARM_UP_STEPS:
                export.sample(group, self._timed + 1, self._host.pauses.usual_s)
            self._timed += len(group.seconds)

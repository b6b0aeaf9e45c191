"""The probe that reads the marks: it exports each step, and tells the supervisor of the pace."""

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
from rankscope._model.parts.timing import Timing
from rankscope._probes.probe import Moment, Probe
from rankscope._probes.timing import calls, marks
from rankscope._probes.timing.device import DeviceMarks
from rankscope._probes.timing.export import StepExport
from rankscope._probes.timing.forward import Models
from rankscope._probes.timing.gaps import Gaps, computes_loss
from rankscope._probes.timing.loaders import Loaders
from rankscope._probes.timing.marks import BETWEEN
from rankscope._probes.timing.pace import Counters, Pace
from rankscope._probes.timing.pauses import Pauses
from rankscope._probes.timing.split import Run, Splitter
from rankscope._probes.timing.steps import Steps
from rankscope._telemetry import runtime
from rankscope._telemetry.pipeline import Pipeline

# Samples in quick succession: until the first step, and then after it and after each find.
_FIRST_SAMPLES, _MORE_SAMPLES = 400, 30
# A worker that seems to stand still may be running a model that has not been found yet.
_STILL_S, _SEARCH_S, _STILL_SAMPLES = 0.8, 10.0, 50
_DENSE_S, _YOUNG_LOADER_S, _LOADER_S = 0.01, 0.025, 0.1
_AT_ONCE = 4096
_WARM_UP_STEPS = 3
_SAVES = re.compile(r"(^|\.)(_?(save|write)\w*(checkpoint|ckpt|state|model)\w*|save|checkpoint)$")


def _cpu_wait_s(thread: int | None) -> float:
    """For how long the thread has been ready to run, with no core to run on."""
    native = next((t.native_id for t in threading.enumerate() if t.ident == thread), None)
    try:
        with open(f"/proc/self/task/{native}/schedstat", "rb", buffering=0) as file:
            return int(file.read().split()[1]) / 1e9
    except OSError:
        return 0.0


class _Clock:
    """The steps by one clock, the host's or the device's."""

    def __init__(
        self, queue: deque[float], read: Callable[[], Counters], splitter: Splitter
    ) -> None:
        self.splitter, self.pauses, self.pace = splitter, Pauses(), Pace(read)
        self.training_s, self._give_way = 0.0, Pacer()
        self._queue, self._read, self._has_stepped = queue, read, False
        self._collected_s = self._collected_lately = 0.0

    def advance(self) -> Iterator[Run]:
        queued, collected_s = take(self._queue, len(self._queue)), marks.current.collected_s()
        collecting_s = collected_s - self._collected_s  # In these steps, or about then.
        for start in range(0, len(queued), _AT_ONCE):
            for run in self.splitter.split(queued[start : start + _AT_ONCE]):
                if run.is_real and not self._has_stepped:
                    self._has_stepped, self.pauses, self.pace = True, Pauses(), Pace(self._read)
                pause_s, training_s = self.pauses.judge(run, collecting_s)
                self.pace.add(run, pause_s)
                self._collected_s = self._collected_lately
                if run.is_real:
                    self.training_s += training_s
                    yield run
            self._give_way()
        self._collected_lately = collected_s
        self.pace.close_window()


class Phases(Probe):
    name = "phases"

    def __init__(
        self,
        steps: Steps,
        spent_by_function: Callable[[], dict[str, float]],
        waits_on_device: Callable[[], bool],
        is_enabled: bool,
    ) -> None:
        """If it is not enabled, nothing is wrapped, and only whole steps are timed."""
        self._steps, self._spent_by_function = steps, spent_by_function
        self._waits_on_device, self._is_enabled = waits_on_device, is_enabled
        dynamo.watch_for_import()
        self.upstream: Callable[[], int | None] = lambda: None
        self._is_on_host = True
        self._device: _Clock | None = None
        self._gaps = Gaps()
        self._host = _Clock(marks.current.queue, self._counters, Splitter(self._gaps))
        if is_enabled:
            self._models, self._loaders = Models(), Loaders()
            calls.time_calls(calls.ON_HOST)
            marks.current.time_collections()
            steps.on_lead.append(lambda parameter: self.note_tensors([parameter]))

    def attach(self) -> None:
        """In the process that is the rank, which can be a fork of the one that made this."""
        self._lock = threading.RLock()
        self._dense, self._has_stepped = _FIRST_SAMPLES, False
        self._timed = 0
        marks.current.thread = stacks.training_thread()

    @dynamo.never_compiled
    def on_backward(self, tensors: Sequence[Any], step: int) -> None:
        dynamo.eagerly(self.note_tensors, tensors)

    def note_tensors(self, tensors: Sequence[Any]) -> None:
        """On the job's thread. A loss or a parameter shows where the work is done."""
        is_known = self._device or not self._is_enabled
        if is_known or not tensors or getattr(tensors[0], "is_cpu", True):
            return
        self._is_on_host = False
        if tensors[0].is_cuda and marks.current.thread:
            queue = DeviceMarks(tensors[0].get_device()).queue
            self._device = _Clock(queue, self._counters, Splitter(self._gaps, is_host=False))

    def sample_interval(self) -> float:
        if not self._may_train():
            return math.inf
        if self._dense > 0:
            return _DENSE_S
        if self._loaders.samples:
            return _YOUNG_LOADER_S if (self._device or self._host).pace.is_young else _LOADER_S
        return math.inf

    def _may_train(self) -> bool:
        """Making an optimizer imports the compiler."""
        return self._is_enabled and "torch._dynamo" in sys.modules

    def sample(self) -> None:
        if not self._may_train():
            return
        current = marks.current
        self._loaders.sample(thread := current.thread or 0)
        self._dense -= 1
        if self._steps.count and not self._has_stepped:
            self._dense, self._has_stepped = _MORE_SAMPLES, True
        if (before := current.state) not in BETWEEN:
            return
        now, stack = time.perf_counter(), frames.stack(thread)
        if before == current.state:
            self._gaps.note_sample(now, computes_loss(stack, current.loop))
            is_new = self._models.look(thread, stack[::-1])
            if is_new or (self._steps.count and self._loaders.look(stack)):
                self._dense = max(self._dense, _MORE_SAMPLES)

    def read(self, moment: Moment) -> Timing | None:
        if pipeline := runtime.started():
            pipeline.attachment(self._join)
        self._advance()
        if self._is_enabled and marks.current.state in BETWEEN and moment.idle_s >= _STILL_S:
            self._models.wrap_inner()
            self._dense = max(self._dense, _STILL_SAMPLES * (moment.idle_s < _SEARCH_S))
        if pipeline and moment.ending:  # A watch detaches before its last flush.
            self._export_totals(pipeline)
        if not (self._is_enabled and (self._steps.count or self._host.pace.steps)):
            return None
        # A host that runs ahead of its device is late wherever it happens to wait for it.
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

    def _join(self, pipeline: Pipeline) -> None:
        pipeline.before_collect.append(lambda pace: self._export_totals(pipeline))

    def _export_totals(self, pipeline: Pipeline) -> None:
        if (count := self._steps.progress()) and marks.current.thread:
            with self._lock:
                first_at = self._steps.first_at or time.time()
                totals = count, self._host.training_s, self._checkpoint_s()
                pipeline.attachment(StepExport).totals(first_at, *totals)

    def _counters(self) -> Counters:
        if not self._is_enabled:
            return Counters(time.perf_counter(), 0.0, 0.0, 0, 0.0, {})
        return Counters(
            time.perf_counter(),
            marks.current.collected_s(),
            _cpu_wait_s(marks.current.thread),
            self._loaders.samples,
            self._loaders.busy,
            self._spent_by_function(),
        )

    def _checkpoint_s(self) -> float:
        """The calls that we know may lie inside a `@prof` function that is named for the task."""
        named = [s for name, s in self._spent_by_function().items() if _SAVES.search(name)]
        return max([self._host.splitter.checkpoint_s, *named])

    def _advance(self) -> None:
        if not marks.current.thread:
            return
        with self._lock:
            pipeline = runtime.started()
            export = pipeline.attachment(StepExport) if pipeline else None
            for name, clock in (("host", self._host), ("device", self._device)):
                if clock and self._is_enabled and self._models.in_compiled_function:
                    clock.splitter.guesses = sys.maxsize
                for run in clock.advance() if clock else ():
                    if export:
                        self._export_run(export, run, name)

    def _export_run(self, export: StepExport, run: Run, clock: str) -> None:
        if self._is_enabled:
            export.phases(run, clock)
        if clock == "host":
            export.durations(run)
            if self._is_enabled and self._timed >= _WARM_UP_STEPS:
                export.sample(run, self._timed + 1, self._host.pauses.usual_s)
            self._timed += len(run.seconds)

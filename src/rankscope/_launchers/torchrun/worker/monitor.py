"""The worker's own thread: it samples the collectives and keeps the agent informed."""

import os
import random
import sys
import threading
import time
from collections.abc import Callable
from itertools import islice
from traceback import walk_stack
from types import FrameType

import psutil

from rankscope._base import names
from rankscope._base.errors import Guard
from rankscope._base.settings import hang_timeout
from rankscope._base.threads import start_thread
from rankscope._diagnosis.hangs import looks_waiting
from rankscope._instruments.sites import Profiler
from rankscope._launchers.torchrun import exchange
from rankscope._launchers.torchrun.worker.collectives import Collectives, Standing
from rankscope._launchers.torchrun.worker.steps import Steps
from rankscope._launchers.torchrun.worker.waits import Waits
from rankscope._telemetry import runtime, termination
from rankscope._telemetry.pipeline import Pipeline

# Dense at first, for a quick verdict on a short job, and then sparse for the long run.
_EARLY_INTERVAL_S, _EARLY_SAMPLES = 0.01, 1_000
_INTERVAL_S = 0.1


class _Usage:
    """Exports the process's CPU time and memory."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._registry = pipeline.registry
        self._process = psutil.Process()
        self._cpu_seconds = 0.0
        pipeline.before_collect.append(self._record)

    def _record(self, pace: Callable[[], None]) -> None:
        used, self._cpu_seconds = self._cpu_seconds, time.process_time()
        self._registry.record(names.CPU_TIME, "counter", self._cpu_seconds - used, {}, "s")
        self._registry.record(names.MEMORY, "gauge", self._process.memory_info().rss, {}, "By")


def _profiler() -> Profiler | None:
    pipeline = runtime.started()
    return pipeline.attachment(Profiler) if pipeline else None


def _main_frame() -> FrameType | None:
    return sys._current_frames().get(threading.main_thread().ident or 0)


def _main_stack() -> list[exchange.Frame]:
    innermost = _main_frame()
    frames = islice(walk_stack(innermost), exchange.MAX_FRAMES) if innermost else ()
    return [(frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in frames][::-1]


def _is_blocked() -> bool:
    """Whether the main thread is in a call that can wait for a collective.

    gloo's counters alone can mislead: after two collectives end out of order, they show one as
    pending until the next.
    """
    frame = _main_frame()
    return bool(
        frame and (looks_waiting([frame.f_code.co_filename]) or "wait" in frame.f_code.co_names)
    )


class Monitor:
    def __init__(self, pulse_file: int) -> None:
        self._pulse_file = pulse_file
        self._process = psutil.Process()
        self._collectives = Collectives()
        self._steps = Steps(self._collectives.note_step)
        self._waits = Waits(lambda: found.seconds() if (found := _profiler()) else {})
        self._detail_after = hang_timeout() / 2
        self._detail: Standing | None = None
        self._beats = self._activity = 0
        self._active_at = time.monotonic()
        self.beat()
        start_thread("monitor", self._run)

    def _run(self) -> None:
        jitter = random.Random()  # A fixed interval could fall into step with the training loop.
        samples, last, next_beat = 0, time.monotonic(), 0.0
        standing = Standing()
        with Guard("watching this worker's progress"):
            while True:
                early = standing.waiting is not None and samples < _EARLY_SAMPLES
                nap = (_EARLY_INTERVAL_S if early else _INTERVAL_S) * jitter.uniform(0.5, 1.5)
                time.sleep(nap)
                standing, now = self._collectives.standing(), time.monotonic()
                if standing.waiting is not None:
                    samples += bool(self._steps.count) or now - self._active_at < 1
                    step = self._steps.count or max((standing.reached or {}).values(), default=0)
                    waiting = standing.waiting and (self._collectives.on_device or _is_blocked())
                    self._waits.sample(step, waiting, nap, now - last)
                last = now
                if now >= next_beat:
                    next_beat = now + exchange.PULSE_S
                    self.beat()

    def beat(self) -> None:
        if pipeline := runtime.started():
            pipeline.attachment(_Usage)
        standing, now = self._collectives.standing(), time.monotonic()
        profiler = _profiler()
        activity = self._steps.count + standing.total + (profiler.calls() if profiler else 0)
        stalled = activity == self._activity
        if not stalled:
            self._activity, self._active_at, self._detail = activity, now, None
        elif standing.waiting is not None and now - self._active_at >= self._detail_after:
            standing = self._detail = self._detail or self._collectives.standing(in_detail=True)
        self._beats += 1
        pulse = exchange.Pulse(
            self._beats,
            os.getpid(),
            self._process.memory_info().rss,
            termination.stands_in_for_default(),
            self._steps.count,
            activity,
            len(sys.modules),
            standing.waiting,
            standing.reached,
            standing.collective,
            standing.usual,
            _main_stack() if stalled else (),
            *self._waits.summary(),
        )
        try:
            exchange.write(self._pulse_file, pulse)
        except OSError:
            pass  # The agent sees a stale pulse. The disk may have room again by the next one.

"""The probe that samples the training thread, and charges each sample to a line and a phase."""

import math
import random
import threading
import time
from bisect import bisect_right
from collections import deque
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

from rankscope._base import names
from rankscope._base.interpreter import frames
from rankscope._base.interpreter.frames import Place
from rankscope._model.parts.hotspots import (
    Activity,
    CodeLine,
    Hotspots,
    RecentHotspots,
    SampledStack,
)
from rankscope._model.parts.timing import SlowerSteps
from rankscope._probes.hotspots import folding
from rankscope._probes.hotspots.export import HotspotExport
from rankscope._probes.hotspots.sampler import Sampler, Schedule
from rankscope._probes.hotspots.totals import RecentSamples, StackTotals
from rankscope._probes.hotspots.workers import LoaderWorkers
from rankscope._probes.probe import Moment, Probe
from rankscope._probes.timing import tracker
from rankscope._probes.timing.probe import PhaseProbe
from rankscope._probes.timing.split import StepGroup, phase_of
from rankscope._probes.timing.tracker import BETWEEN, DATA, EVALUATING, WAITING
from rankscope._telemetry import runtime

_MAX_PENDING = 4096
# The recent hot spots are worked out again after this many samples.
_REFRESH_SAMPLES = 12
# Samples are taken to give the largest share this relative standard error, within these limits.
_ERROR, _FEWEST_SAMPLES, _MOST_SAMPLES = 0.06, 64, 400
_SECOND_LOOK_S = 0.0002
# When steps slow down, samples are taken quickly again, but not more often than this.
_HURRY_EVERY_S = 300.0


class _Sample(NamedTuple):
    at: float
    seconds: float
    state: int
    activity: Activity
    frames: tuple[CodeLine, ...]
    waits_for_workers: bool


def _joined(waiting: Sequence[CodeLine], loading: Sequence[CodeLine]) -> tuple[CodeLine, ...]:
    """Put what a loader runs in place of the library call in which the job waits for it."""
    return (*(frame for frame in waiting if frame.line or not loading), *loading)


def _at_first() -> Schedule:
    return Schedule(time.monotonic(), _MOST_SAMPLES)


def _samples_needed(recent: Hotspots) -> float:
    share = recent.top[0].share if recent.top else _ERROR
    return min(max((1 - share) / share / _ERROR**2, _FEWEST_SAMPLES), _MOST_SAMPLES)


class HotspotProbe(Probe):
    name = "hotspots"

    def __init__(self, phases: PhaseProbe, workers: LoaderWorkers) -> None:
        self._phases, self._workers = phases, workers
        self._sampler: Sampler | None = None
        self._pending: deque[_Sample] = deque(maxlen=_MAX_PENDING)
        """Samples of the step that is under way. Only those of finished steps count."""
        self._stepped: deque[tuple[_Sample, str]] = deque(maxlen=_MAX_PENDING)
        self._lock, self._random = threading.RLock(), random.Random()
        self._may_hurry_at = 0.0
        self._forget()
        workers.schedule = self._schedule
        phases.on_steps.append(self._note_steps)
        phases.on_restart.append(self._forget)

    def _forget(self, is_trial: bool = False) -> None:
        self._recent, self._unseen = RecentSamples(), 0
        self._part: RecentHotspots | None = None
        if not is_trial:
            self._totals = StackTotals()
            self._hurry()

    def _schedule(self) -> tuple[float, float]:
        """As a plain tuple, which a spawned worker can unpickle before it has found rankscope."""
        began_at, samples = self._sampler.schedule if self._sampler else _at_first()
        return began_at, samples

    def _hurry(self) -> None:
        if self._sampler:
            self._sampler.schedule = _at_first()

    def _take(self, seconds: float) -> None:
        if not (thread := tracker.current.thread):
            sampler, self._sampler = self._sampler, None
            return sampler.stop() if sampler else None
        at, state, stack = time.perf_counter(), tracker.current.state, frames.places(thread)
        if not stack:
            return None
        activity: Activity = "peers" if state & WAITING else "work"
        if activity == "work" and state != DATA and self._waits_for_device(thread, stack):
            activity = "device"
        folded, for_workers = folding.fold(stack), False
        if state == DATA and folding.is_blocked(stack):
            for_workers = any(name.endswith("_try_get_data") for _, name, _ in stack)
            folded = folded if for_workers else _joined(folded, self._prefetching(thread))
        return self._pending.append(_Sample(at, seconds, state, activity, folded, for_workers))

    def _waits_for_device(self, thread: int, stack: Sequence[Place]) -> bool:
        """Our thread must not ask the device. A line that reads from it, and stays, is waiting."""
        if self._phases.is_on_host or not folding.may_read_device(stack[0]):
            return False
        before = frames.stack(thread)[:1]
        time.sleep(_SECOND_LOOK_S)
        return frames.stack(thread)[:1] == before

    def _prefetching(self, training_thread: int) -> tuple[CodeLine, ...]:
        """The stack of one of the job's threads that may be filling the queue."""
        others = [each.ident or 0 for each in threading.enumerate()]
        for thread in self._random.sample(others, min(len(others), 8)):
            stack = frames.places(thread) if thread != training_thread else []
            own = list(takewhile(lambda frame: not frame[0].endswith("/threading.py"), stack))
            folded = () if folding.is_blocked(stack) else folding.fold(own, may_lack_own=True)
            if any(frame.line for frame in folded):
                return folded
        return ()

    def _note_steps(self, group: StepGroup) -> None:
        """Only a whole step shows the phase of the time between two timed calls, like the loss."""
        pending, times = self._pending, group.times
        while pending and pending[0].at < times[-1]:
            if (sample := pending.popleft()).at >= times[0]:
                judged = group.states[(bisect_right(times, sample.at) - 1) % len(group.states)]
                is_judged = sample.state in BETWEEN and not judged & EVALUATING
                phase = names.PHASES[phase_of(judged if is_judged else sample.state)]
                self._stepped.append((sample, phase))

    def read(self, moment: Moment) -> RecentHotspots | None:
        if not (self._sampler or moment.ending) and self._phases.steps_done():
            self._sampler = Sampler(self._take, _at_first())
        with self._lock:  # The job's own thread reads too, as it ends.
            self._add_stepped()
            if (slower := self._phases.slowdown()) and time.monotonic() >= self._may_hurry_at:
                self._may_hurry_at = time.monotonic() + _HURRY_EVERY_S
                self._hurry()
            pipeline = runtime.started() if self._totals.samples else None
            export = pipeline.attachment(HotspotExport) if pipeline else None
            if self._unseen >= _REFRESH_SAMPLES:
                self._unseen, self._part = 0, self._summary(slower)
                if self._sampler:
                    needed = _samples_needed(self._part.now)
                    self._sampler.schedule = self._sampler.schedule._replace(samples=needed)
                if export:
                    export.shares(self._part.now)
            if export:
                export.profile(self._totals, is_last=moment.ending or moment.failing)
            return self._part

    def _add_stepped(self) -> None:
        self._workers.receive()
        while self._stepped:
            sample, phase = self._stepped.popleft()
            loading = self._workers.running_at(sample.at) if sample.waits_for_workers else ()
            folded = _joined(sample.frames, loading) if loading else sample.frames
            stack = SampledStack(folded, phase, sample.activity)
            self._totals.add(stack, sample.seconds)
            self._recent.add(sample.at, stack, sample.seconds)
            self._unseen += 1

    def _summary(self, slower: SlowerSteps | None) -> RecentHotspots:
        if not slower:
            return RecentHotspots(self._recent.hotspots(math.inf))
        recent = self._recent.hotspots(slower.since - time.time() + time.perf_counter())
        return RecentHotspots(recent, self._recent.earlier.hotspots())

"""Steps as histograms, and a few of them as spans."""

import time
from collections.abc import Sequence
from itertools import groupby

from rankscope._base import names
from rankscope._probes.timing.marks import CHECKPOINT, FORWARD, NO_GRAD, OTHER, WAITING, Mark
from rankscope._probes.timing.split import Step
from rankscope._telemetry.pipeline import Pipeline
from rankscope._telemetry.registry import Feed

_SAMPLE_EVERY_S = 30.0
_SLOW_FACTOR, _MIN_EXCESS_S = 2, 0.05
_MAX_CHILDREN = 32
_NAMES = {
    "host": (names.PHASE_DURATION, names.WAITING_DURATION),
    "device": (names.PHASE_DEVICE_DURATION, names.WAITING_DEVICE_DURATION),
}


class StepExport:
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._feeds: dict[tuple[str, str], Feed] = {}
        self._next_span = {"periodic": 0.0, "slow": 0.0}

    def _extend(self, name: str, values: Sequence[float], phase: str = "") -> None:
        if (name, phase) not in self._feeds:
            registry, labels = self._pipeline.registry, {names.PHASE: phase} if phase else {}
            self._feeds[name, phase] = registry.feed(
                registry.series(name, "histogram", "s", labels)
            )
        self._feeds[name, phase].pending.extend(values)

    def durations(self, steps: Sequence[Step]) -> None:
        self._extend(names.STEP_DURATION, [step.seconds for step in steps])

    def phases(self, steps: Sequence[Step], clock: str) -> None:
        by_phase, waiting = _NAMES[clock]
        for index, phase in enumerate(names.PHASES):
            self._extend(by_phase, [s.own[index] + s.waiting[index] for s in steps], phase)
        self._extend(waiting, [sum(step.waiting) for step in steps])

    def sample(self, step: Step, number: int, usual_s: float) -> None:
        """One step in a while, and in the same while one that is slow."""
        is_slow = step.seconds > _SLOW_FACTOR * usual_s + _MIN_EXCESS_S
        reason = "slow" if is_slow else "periodic"
        if step.began < self._next_span[reason]:
            return
        self._next_span[reason] = step.began + _SAMPLE_EVERY_S
        origin, tracer = time.time() - time.perf_counter(), self._pipeline.tracer
        facts = {names.STEP_NUMBER: number, names.SAMPLED_AS: reason}
        span = tracer.start("step", facts, int((origin + step.began) * 1e9))
        detach = span.attach()
        for phase, since, until, waited in _children(step):
            name = names.PHASES[phase]
            facts = {names.PHASE: name, names.STEP_WAITING: waited}
            tracer.start(name, facts, int((origin + since) * 1e9)).end(int((origin + until) * 1e9))
        detach()
        span.end(int((origin + step.began + step.seconds) * 1e9))


def _phase_of(part: Mark) -> int:
    state = part[1] & ~WAITING
    return {NO_GRAD: FORWARD, CHECKPOINT: OTHER}.get(state, state)


def _children(step: Step) -> list[tuple[int, float, float, float]]:
    """Each run of one phase: its start, its end and the waiting in it. Of many, the longest."""
    runs, reached = [], step.began
    for phase, parts in groupby(step.parts, _phase_of):
        since, waited = reached, 0.0
        for until, state in parts:
            waited += until - reached if state & WAITING else 0.0
            reached = until
        runs.append((phase, since, reached, waited))
    runs = [run for run in runs if run[0] != OTHER or run[2] - run[1] > step.seconds / 100]
    return sorted(runs, key=lambda run: run[1] - run[2])[:_MAX_CHILDREN]

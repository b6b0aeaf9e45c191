"""The phases of each rank's steps, and how long it trained, from its last metrics."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from rankscope._base import names
from rankscope._diagnosis.goodput import RankTime, training_of
from rankscope._model.nodes import Training
from rankscope._model.parts.progress import Numbering
from rankscope._report.reading.launches import Origin
from rankscope._report.reading.moments import CallTime
from rankscope._report.reading.processes import Process
from rankscope._report.reading.series import Reading
from rankscope._report.roles import RankLoad

StepClock = Literal["host", "device"]

_CLOCKS: dict[str, StepClock] = {
    names.PHASE_DURATION: "host",
    names.WAITING_DURATION: "host",
    names.PHASE_DEVICE_DURATION: "device",
    names.WAITING_DEVICE_DURATION: "device",
}
METRICS = frozenset(
    (
        *_CLOCKS,
        names.TRAINING_TIME,
        names.CHECKPOINT_TIME,
        names.COMPILE_TIME,
        names.CHECKPOINTS,
        names.STEP_CURRENT,
        names.JOB_TRIAL,
    )
)
"""The metrics that a report shows only as phases and goodput, and not as values."""


@dataclass
class MeanStep:
    """The seconds that a rank spends in each phase. `waiting_s` is a part of the other five."""

    rank: int
    clock: StepClock
    """`device` where events on the GPU timed the steps."""
    data_s: float
    forward_s: float
    backward_s: float
    optimizer_s: float
    other_s: float
    waiting_s: float

    @property
    def step_s(self) -> float:
        return self.data_s + self.forward_s + self.backward_s + self.optimizer_s + self.other_s


@dataclass(slots=True)
class _RankProgress:
    first_step_at: float | None = None
    steps: int = 0
    stepped_s: float = 0.0
    """The sum of the steps' durations, which includes pauses."""
    training_s: float | None = None
    checkpoint_s: float = 0.0
    compile_s: float = 0.0
    startup_compile_s: float = 0.0
    checkpoints: int = 0
    has_optimizer: bool = False


class StepTimes:
    def __init__(self) -> None:
        self._phases: dict[tuple[int, StepClock], dict[str, CallTime]] = defaultdict(dict)
        self._progress: dict[int, dict[int, _RankProgress]] = {}
        """By attempt, and then by rank."""

    def add(self, attempt: int, rank: int, readings: list[Reading]) -> None:
        progress = self._progress.setdefault(attempt, {}).setdefault(rank, _RankProgress())
        for reading in readings:
            name, timed = reading.name, reading.histogram
            if name in _CLOCKS:
                phases = self._phases[rank, _CLOCKS[name]]
                phase = reading.attributes.get(names.PHASE, "waiting")
                before = phases.get(phase, CallTime())
                phases[phase] = CallTime(before.calls + timed.total, before.total_s + timed.sum)
            elif name == names.TRAINING_TIME:
                progress.training_s = reading.value
            elif name == names.CHECKPOINT_TIME:
                progress.checkpoint_s = reading.value
            elif name == names.COMPILE_TIME:
                progress.compile_s += reading.value
                if reading.attributes.get(names.TIME_CATEGORY) == "startup":
                    progress.startup_compile_s += reading.value
            elif name == names.CHECKPOINTS:
                progress.checkpoints += int(reading.value)
            elif name == names.STEP_CURRENT:
                progress.has_optimizer = True
            elif name == names.STEPS:
                progress.first_step_at = reading.start
            elif name == names.STEP_DURATION:
                progress.steps += timed.total
                progress.stepped_s += timed.sum

    def phases(self) -> list[MeanStep]:
        """Return each rank's mean step, on the device's clock if it has one."""
        found = []
        for rank in sorted({rank for rank, _ in self._phases}):
            clock: StepClock = "device" if (rank, "device") in self._phases else "host"
            totals = (
                self._phases[rank, clock].get(p, CallTime()) for p in (*names.PHASES, "waiting")
            )
            found.append(MeanStep(rank, clock, *(t.total_s / max(t.calls, 1) for t in totals)))
        return found

    def loads(self, processes: Sequence[Process]) -> list[RankLoad]:
        """How long each rank has worked and waited, over all attempts."""
        places = ((p.rank, p.resource.attributes) for p in processes if p.resource.kind == "worker")
        roles = {rank: Origin.of(resource).role for rank, resource in places if rank is not None}
        trainers = {r for each in self._progress.values() for r in each if each[r].has_optimizer}
        found = []
        for rank, role in sorted(roles.items()):
            phases = self._phases.get((rank, "device")) or self._phases.get((rank, "host"), {})
            whole_s = sum(each.total_s for phase, each in phases.items() if phase != "waiting")
            waiting_s = phases.get("waiting", CallTime()).total_s
            found.append(RankLoad(rank, role, rank in trainers, whole_s, waiting_s))
        return found

    def training(self, attempt: int, numbering: Numbering) -> Training:
        """A rank that recorded no training time is taken to have trained throughout its steps."""
        return training_of(
            [
                RankTime(
                    each.first_step_at,
                    each.steps,
                    each.stepped_s if each.training_s is None else each.training_s,
                    each.checkpoint_s,
                    each.compile_s,
                    each.startup_compile_s,
                    each.checkpoints,
                    numbering if each.has_optimizer else None,
                )
                for each in self._progress.get(attempt, {}).values()
                if each.first_step_at is not None and each.steps
            ]
        )

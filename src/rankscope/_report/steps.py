"""The phases of each rank's steps, and the time that it trained, from its last metrics."""

from dataclasses import dataclass

from rankscope._base import names
from rankscope._base.records import Attributes, Distribution
from rankscope._diagnosis.goodput import RankTime, training_of
from rankscope._model.nodes import Training

_HOST = (names.PHASE_DURATION, names.WAITING_DURATION)
_DEVICE = (names.PHASE_DEVICE_DURATION, names.WAITING_DEVICE_DURATION)
PHASE_METRICS = frozenset((*_HOST, *_DEVICE))
TIME_METRICS = frozenset((names.TRAINING_TIME, names.CHECKPOINT_TIME))


@dataclass
class Phases:
    """Mean seconds a step. `waiting_s` is a part of the other five."""

    rank: int
    clock: str
    """`device` where CUDA events timed the steps, and otherwise `host`."""
    data_s: float
    forward_s: float
    backward_s: float
    optimizer_s: float
    other_s: float
    waiting_s: float

    @property
    def step_s(self) -> float:
        return self.data_s + self.forward_s + self.backward_s + self.optimizer_s + self.other_s


class StepTimes:
    def __init__(self) -> None:
        self._phases: dict[tuple[int, str], dict[str, tuple[int, float]]] = {}
        self._ranks: dict[int, dict[int, dict[str, float]]] = {}

    def add_phase(self, rank: int, name: str, attributes: Attributes, value: Distribution) -> None:
        totals = self._phases.setdefault((rank, "host" if name in _HOST else "device"), {})
        phase = attributes.get(names.PHASE, "waiting")
        count, seconds = totals.get(phase, (0, 0.0))
        totals[phase] = (count + value.total, seconds + value.sum)

    def set_total(self, attempt: int, rank: int, name: str, value: float) -> None:
        self._ranks.setdefault(attempt, {}).setdefault(rank, {})[name] = value

    def add_total(self, attempt: int, rank: int, name: str, value: float) -> None:
        totals = self._ranks.setdefault(attempt, {}).setdefault(rank, {})
        totals[name] = totals.get(name, 0) + value

    def phases(self) -> list[Phases]:
        clocks = dict(sorted(self._phases, key=lambda key: (key[0], key[1] == "device")))
        found = []
        for rank, clock in clocks.items():
            totals = [
                self._phases[rank, clock].get(p, (0, 0.0)) for p in (*names.PHASES, "waiting")
            ]
            found.append(Phases(rank, clock, *(spent / max(count, 1) for count, spent in totals)))
        return found

    def training(self, attempt: int) -> Training:
        """An older journal has only the steps' durations, pauses and all."""
        return training_of(
            [
                RankTime(
                    totals["first_step_at"],
                    int(totals["steps"]),
                    totals.get(names.TRAINING_TIME, totals["stepped_s"]),
                    totals.get(names.CHECKPOINT_TIME, 0.0),
                )
                for totals in self._ranks.get(attempt, {}).values()
                if "first_step_at" in totals and "steps" in totals
            ]
        )

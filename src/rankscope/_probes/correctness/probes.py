"""Making the probes of this folder, and joining them to the steps and the loss."""

from collections.abc import Sequence
from typing import Any

from rankscope._base.errors import contain
from rankscope._base.settings import is_enabled, traces_nan
from rankscope._probes.correctness.data import DataProbe
from rankscope._probes.correctness.environment import EnvironmentProbe
from rankscope._probes.correctness.gradients import GradientWatch
from rankscope._probes.correctness.layout import Layout
from rankscope._probes.correctness.loss import LossProbe
from rankscope._probes.correctness.order import OrderProbe
from rankscope._probes.correctness.replicas import ReplicaProbe
from rankscope._probes.correctness.spikes import SpikeProbe
from rankscope._probes.correctness.trace_nan import NanTracer
from rankscope._probes.probe import Probe
from rankscope._probes.timing.backward import OnBackward
from rankscope._probes.timing.steps import StepProbe


class Correctness:
    def __init__(self, steps: StepProbe, loss: LossProbe | None, first: OnBackward) -> None:
        """Before each backward pass, `first` is called, and then these probes.

        Without `loss`, only the settings are read.
        """
        self.probes: list[Probe] = []
        self._listeners = [first]
        layout = Layout()
        if is_enabled(EnvironmentProbe.name):
            self._add(EnvironmentProbe(steps, layout))
        if loss is None:
            return
        steps.on_trial.append(loss.on_trial)
        if is_enabled(ReplicaProbe.name) or is_enabled(DataProbe.name):
            layout.follow_forward_passes()
        if is_enabled(ReplicaProbe.name):
            self._add(ReplicaProbe(steps, layout))
        if is_enabled(DataProbe.name):
            self._add(order := OrderProbe(steps))
            self._add(data := DataProbe(steps, layout))
            steps.on_trial.append(order.on_trial)
            loss.on_loss.append(data.on_loss)
        if is_enabled(SpikeProbe.name):
            self.probes.append(spikes := SpikeProbe())
            loss.on_loss.append(spikes.on_loss)
            steps.on_trial.append(spikes.on_trial)
        if is_enabled("gradients"):
            self._listeners.append((gradients := GradientWatch(loss.on_gradient)).on_backward)
            steps.on_trial.append(gradients.on_trial)
        if traces_nan():
            loss.tracer = NanTracer()
            loss.on_loss.append(loss.tracer.on_loss)
            self._listeners.append(loss.tracer.on_backward)

    def _add(self, probe: EnvironmentProbe | ReplicaProbe | OrderProbe | DataProbe) -> None:
        self.probes.append(probe)
        self._listeners.append(probe.on_backward)

    def on_backward(self, roots: Sequence[Any], step: int) -> None:
        for tell in self._listeners:
            try:
                tell(roots, step)
            except Exception as error:  # The others must still be told.
                contain(tell.__qualname__, error)

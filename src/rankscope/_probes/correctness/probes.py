"""Making the probes of this folder, and joining them to the steps and the loss."""

from collections.abc import Sequence
from typing import Any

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
from rankscope._probes.timing import tracker
from rankscope._probes.timing.backward import OnBackward
from rankscope._probes.timing.steps import StepProbe


class Correctness:
    def __init__(self, steps: StepProbe, loss: LossProbe | None, first: OnBackward) -> None:
        """Before each backward pass, `first` is called, and then these probes.

        Without `loss`, only the settings are read.
        """
        self.probes: list[Probe] = []
        self._first = first
        self._replicas: ReplicaProbe | None = None
        layout = Layout()
        if is_enabled(EnvironmentProbe.name):
            self.probes.append(EnvironmentProbe(steps, layout))
        if loss is None:
            return
        steps.on_trial.append(loss.on_trial)
        if is_enabled(ReplicaProbe.name) or is_enabled(DataProbe.name):
            layout.follow_forward_passes()
        if is_enabled(ReplicaProbe.name):
            self._replicas = ReplicaProbe(steps, layout)
            self.probes.append(self._replicas)
        if is_enabled(DataProbe.name):
            order, data = OrderProbe(steps), DataProbe(steps, layout)
            self.probes += [order, data]
            steps.on_trial.append(order.on_trial)
            loss.on_losses.append(data.on_losses)
        if is_enabled(SpikeProbe.name):
            self.probes.append(spikes := SpikeProbe())
            loss.on_losses.append(spikes.on_losses)
            steps.on_trial.append(spikes.on_trial)
        if is_enabled("gradients"):
            steps.on_trial.append(GradientWatch(steps, loss.on_gradient).on_trial)
        if traces_nan():
            loss.tracer = NanTracer()
            tracker.current.before_backward.add(loss.tracer.on_backward)

    def on_backward(self, roots: Sequence[Any], step: int) -> None:
        self._first(roots, step)
        if tracker.current.before_backward:
            tracker.current.before_backward.tell(roots)
        if self._replicas:
            self._replicas.on_backward(roots, step)

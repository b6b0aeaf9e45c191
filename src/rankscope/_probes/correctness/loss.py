"""The loss: the value that `backward` is called on. It has not been averaged across ranks yet."""

import functools
import sys
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from math import isfinite
from types import ModuleType
from typing import Any

from rankscope._base import names
from rankscope._base.interpreter import dynamo, patching
from rankscope._base.records import take
from rankscope._base.system.threads import Deadline
from rankscope._instruments import accelerator, meter, prof
from rankscope._instruments.meter import Meter
from rankscope._instruments.readback import local_value, readback
from rankscope._model.parts.loss import Loss
from rankscope._probes.correctness.checksums import is_traced
from rankscope._probes.correctness.episodes import Episodes
from rankscope._probes.correctness.trace_nan import NanTracer
from rankscope._probes.probe import Moment, Probe
from rankscope._telemetry import runtime
from rankscope._telemetry.pipeline import Pipeline
from rankscope._telemetry.registry import Feed
from rankscope._telemetry.value_log import step_clock

_SCALERS = {
    "torch.amp.grad_scaler": "GradScaler",
    "torch.distributed.fsdp.sharded_grad_scaler": "ShardedGradScaler",
}
_LAST_WAIT_S = 0.5
_MAX_UNSHARED = 2**18

Losses = list[tuple[int, float]]
"""Each with its step."""


def _feed(pipeline: Pipeline) -> Feed:
    return pipeline.registry.feed(pipeline.registry.series(names.LOSS, "gauge", "", {}))


def _readable(root: Any) -> Any:
    """The tensor that holds a root's value. None for a graph's edge, or a tensor without data."""
    torch = sys.modules["torch"]
    if type(root) is torch.Tensor:
        return root
    if not isinstance(tensor := local_value(root), torch.Tensor):
        return None
    is_plain = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    # Reading a collective's result waits for it, but `backward` is about to wait for it anyway.
    return tensor if is_plain or type(tensor).__name__ == "AsyncCollectiveTensor" else None


class LossProbe(Probe):
    name = "loss"

    def __init__(
        self, steps_done: Callable[[], int], on_device: Callable[[Sequence[Any]], None]
    ) -> None:
        """`on_device` is called with each loss that is not on the CPU."""
        self._steps_done, self._on_device = steps_done, on_device
        self._episodes = Episodes()
        self.on_losses: list[Callable[[Losses], None]] = []
        """On the monitor's thread, each is given the losses that have been read since last time."""
        self._unshared: deque[float] = deque(maxlen=_MAX_UNSHARED)
        """Step, loss, step, loss."""
        self.tracer: NanTracer | None = None
        self._step, self._passes, self._passes_before = -1, 0, 0
        self._step_read: int | None = None
        self._unscaled: deque[tuple[weakref.ref[Any], Any]] = deque(maxlen=4)
        meter.listener = self
        for module, name in _SCALERS.items():
            patching.when_imported(module, functools.partial(self._hook_scaler, name))

    def _hook_scaler(self, name: str, module: ModuleType) -> None:
        scaler_class = patching.find(module, name, "loss under that scaler")
        if not (scale := getattr(scaler_class, "scale", None)):
            return

        @functools.wraps(scale)  # `torch.compile` can trace a plain function like this one.
        @dynamo.never_compiled
        def wrapper(scaler: Any, outputs: Any) -> Any:
            try:
                scaled = scale(scaler, outputs)
            except BaseException as error:
                patching.set_traceback(error, error.__traceback__ and error.__traceback__.tb_next)
                raise
            if scaled is not outputs:  # A disabled scaler returns its argument.
                self._episodes.has_scaler = True
                if not prof.compiling():
                    dynamo.eagerly(self._note_scaling, outputs, scaled)
            return scaled

        scaler_class.scale = wrapper

    def _note_scaling(self, outputs: Any, scaled: Any) -> None:
        if (tensor := _readable(outputs)) is not None and tensor.numel() == 1:
            self._unscaled.append((weakref.ref(scaled), tensor.detach()))

    def _before_scaling(self, root: Any) -> Any:
        for index, (scaled, tensor) in enumerate(self._unscaled):
            if scaled() is root:
                del self._unscaled[index]
                return tensor
        # The job divided the scaled loss, or added it to another. The latest loss stands in for it.
        tensor = self._unscaled[-1][1] if self._unscaled else None
        self._unscaled.clear()
        return tensor

    def on_backward(self, tensors: Sequence[Any], step: int) -> None:
        """Runs on the training thread, before a backward pass from these roots."""
        step_clock.count = step  # A metric that is put from now on belongs to this step.
        if step != self._step:
            if self._passes != self._passes_before and self._passes_before:
                self._episodes.uneven_steps.append(self._step)
            self._step, self._passes_before, self._passes = step, self._passes, 0
        self._passes += 1
        if readback.pending:
            readback.collect()
        if len(tensors) != 1 or is_traced() or (root := _readable(tensors[0])) is None:
            return
        is_cpu = root.is_cpu
        if not is_cpu:
            self._on_device(tensors)
            if not accelerator.holds(root):  # On other devices, reading may wait or compile.
                return
            accelerator.usage.device = root.get_device()
        if root.numel() != 1:
            return
        if self._episodes.has_scaler and (root := self._before_scaling(tensors[0])) is None:
            return
        if is_cpu:
            self._record(step, root.item())
        else:
            readback.read_later(root, functools.partial(self._record, step))

    def _record(self, step: int, value: Any) -> None:
        if type(value) is not float:
            return
        is_finite, pipeline, stale_changed = isfinite(value), runtime.started(), False
        if feed := pipeline and pipeline.attachment(_feed):
            feed.log_value(value, ~step)
        self._unshared.extend((step, value))
        if self.tracer:
            self.tracer.on_loss(value)
        if not is_finite or self._episodes.loss:
            self._episodes.note_loss(value, step, self.tracer.forward if self.tracer else None)
            if pipeline:
                nonfinite = pipeline.attachment(Meter.of).nonfinite
                stale_changed = nonfinite.note(names.LOSS, names.LOSS, value, {}, True, step)
        if is_finite and feed:
            feed.pending.append(value)
        if stale_changed and pipeline:  # No finite value's time may lie in a run of NaNs.
            pipeline.registry.fold(pipeline.attachment(_feed))
        self._step_read = step

    def on_gradient(self, step: int, value: float) -> None:
        self._episodes.note_gradient(value, step, self.tracer.backward if self.tracer else None)

    def on_trial(self, first_step: int) -> None:
        self._episodes.begin_trial(first_step)

    # These two make the probe the `ValueListener` of `put_metric`.

    def current_step(self) -> int:
        """A value put between an optimizer step and the next backward pass belongs to that step."""
        done = self._steps_done()
        return done if done == self._step else max(done - 1, 0)

    def note_metric(self, series: object, name: str, value: float, step: int) -> None:
        self._episodes.note_metric(series, name, value, step)

    def read(self, moment: Moment) -> Loss | None:
        if moment.ending:  # The worker's last status is made on the job's own thread.
            Deadline(_LAST_WAIT_S).wait(readback.collect)
        flat = take(self._unshared, len(self._unshared))
        losses = list(zip(map(int, flat[::2]), flat[1::2], strict=False))
        for tell in self.on_losses:
            tell(losses)
        episodes, done = self._episodes, self._steps_done()
        if self._step_read is None and not episodes.metrics:
            return None
        found = episodes.read(done, has_trained=bool(done or self._passes))
        return Loss(self._step_read, episodes.metrics, found)

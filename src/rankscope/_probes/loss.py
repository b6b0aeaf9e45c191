"""The loss: the value that `backward` is called on, which is still the rank's own."""

import functools
import sys
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from math import inf, isfinite
from types import ModuleType
from typing import Any

from rankscope._base import names
from rankscope._base.interpreter import dynamo, patching
from rankscope._base.state import process
from rankscope._base.system.threads import Deadline
from rankscope._instruments import cuda, meter, prof
from rankscope._instruments.meter import Meter
from rankscope._instruments.readback import local_value, readback
from rankscope._model.parts.loss import Loss
from rankscope._probes.episodes import Episodes
from rankscope._probes.probe import Moment, Probe
from rankscope._telemetry import runtime
from rankscope._telemetry.pipeline import Pipeline
from rankscope._telemetry.registry import Feed

_SCALERS = {
    "torch.amp.grad_scaler": "GradScaler",
    "torch.distributed.fsdp.sharded_grad_scaler": "ShardedGradScaler",
}
_LAST_WAIT_S = 0.5


def _feed(pipeline: Pipeline) -> Feed:
    return pipeline.registry.feed(pipeline.registry.series(names.LOSS, "gauge", "", {}))


def _readable(root: Any) -> Any:
    """The tensor that holds a root's value. None for a graph's edge, or a tensor without data."""
    tensor, torch = local_value(root), sys.modules["torch"]
    if not isinstance(tensor, torch.Tensor):
        return None
    is_plain = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    # A collective's result is read once it is there, as `backward` itself is about to do.
    return tensor if is_plain or type(tensor).__name__ == "AsyncCollectiveTensor" else None


class LossProbe(Probe):
    name = "loss"

    def __init__(
        self, steps_done: Callable[[], int], on_device: Callable[[Sequence[Any]], None]
    ) -> None:
        """`on_device` is shown each loss that is not on the CPU."""
        self._steps_done, self._on_device = steps_done, on_device
        self._episodes = Episodes()
        self._step, self._passes, self._passes_before = -1, 0, 0
        self._step_read: int | None = None
        self._unscaled: deque[tuple[weakref.ref[Any], Any]] = deque(maxlen=4)
        self._plain_type: Any = None
        self._feed: list[float] = []
        self._is_usual = False
        """A finite loss needs only to be added to that feed."""
        self._is_traced: Callable[[], int] = int
        meter.observer = self
        process.on_change.append(self._forget_feed)
        patching.when_imported("torch", self._meet_torch)
        for module, name in _SCALERS.items():
            patching.when_imported(module, functools.partial(self._hook_scaler, name))

    def _forget_feed(self) -> None:
        self._is_usual = False

    def _meet_torch(self, torch: ModuleType) -> None:
        self._plain_type = torch.Tensor
        self._is_traced = getattr(torch._C, "_len_torch_dispatch_stack", int)

    def _hook_scaler(self, name: str, module: ModuleType) -> None:
        scaler_class = patching.find(module, name, "loss under that scaler")
        if not (scale := getattr(scaler_class, "scale", None)):
            return

        @functools.wraps(scale)  # A plain function, which `torch.compile` can trace.
        @dynamo.never_compiled
        def wrapper(scaler: Any, outputs: Any) -> Any:
            try:
                scaled = scale(scaler, outputs)
            except BaseException as error:
                patching.set_traceback(error, error.__traceback__ and error.__traceback__.tb_next)
                raise
            if scaled is not outputs:  # It is enabled.
                self._episodes.has_scaler, self._is_usual = True, False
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
        # The scaled loss was divided, or added to another.
        tensor = self._unscaled[-1][1] if self._unscaled else None
        self._unscaled.clear()
        return tensor

    @dynamo.never_compiled
    def on_backward(self, tensors: Sequence[Any], step: int) -> None:
        """On the training thread, before a backward pass from these roots."""
        if step != self._step:
            if self._passes != self._passes_before and self._passes_before:
                self._episodes.uneven_steps.append(self._step)
            self._step, self._passes_before, self._passes = step, self._passes, 0
        self._passes += 1
        is_traced = self._is_traced
        root: Any = tensors[0] if len(tensors) == 1 and not is_traced() else None
        # One more finite loss on the CPU. After a step's work, each further call misses the caches.
        if self._is_usual and type(root) is self._plain_type and root.is_cpu and root.numel() == 1:
            value = root.item()
            if type(value) is float and -inf < value < inf:
                self._feed.append(value)
                self._step_read = step
                return
        dynamo.eagerly(self._read_root, step, root, tensors)

    def _read_root(self, step: int, root: Any, tensors: Sequence[Any]) -> None:
        if readback.pending:
            readback.collect()
        if type(root) is not self._plain_type and (root := _readable(root)) is None:
            return
        is_cpu = root.is_cpu
        if not is_cpu:
            self._on_device(tensors)
            if not root.is_cuda:  # On another device, reading may wait or compile.
                return
            cuda.usage.device = root.get_device()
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
        is_finite, pipeline, is_turn = isfinite(value), runtime.started(), False
        if not is_finite or self._episodes.loss:
            self._episodes.note_loss(value, step)
            if pipeline:
                nonfinite = pipeline.attachment(Meter.of).nonfinite
                is_turn = nonfinite.note(names.LOSS, names.LOSS, value, {}, True, step)
        if is_finite and pipeline:
            self._feed = pipeline.attachment(_feed).pending
            self._feed.append(value)
        if is_turn and pipeline:  # So that no finite value is dated inside a run of NaNs.
            pipeline.registry.fold(pipeline.attachment(_feed))
        is_usual = is_finite and not (self._episodes.loss or self._episodes.has_scaler)
        self._is_usual = is_usual and pipeline is not None and pipeline is runtime.started()
        self._step_read = step

    # For `put_metric`

    def current_step(self) -> int:
        """From an optimizer step until the next backward pass, it is the step that just ended."""
        done = self._steps_done()
        return done if done == self._step else max(done - 1, 0)

    def note_metric(self, series: object, name: str, value: float, step: int) -> None:
        self._episodes.note_metric(series, name, value, step)

    def read(self, moment: Moment) -> Loss | None:
        if moment.ending:  # The worker's last status is made on the job's own thread.
            Deadline(_LAST_WAIT_S).wait(readback.collect)
        episodes, done = self._episodes, self._steps_done()
        if self._step_read is None and not episodes.metrics:
            return None
        found = episodes.read(done, has_trained=bool(done or self._passes))
        return Loss(self._step_read, episodes.metrics, found)

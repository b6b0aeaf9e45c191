"""Signs of life other than steps and collectives: batches, model calls, `@prof` calls, imports."""

import sys

from rankscope._base.interpreter import frames, stacks
from rankscope._instruments.sites import Profiler
from rankscope._model import messages
from rankscope._model.parts.progress import LongTask
from rankscope._probes.probe import Moment, Probe
from rankscope._probes.timing import tracker
from rankscope._telemetry import runtime

_MODULE_FILE = "/torch/nn/modules/module.py"
_COMPILED_GRAPHS = ("<eval_with_key>", "/torchinductor_")
_COMPILER = (
    "/torch/_dynamo/convert_frame.py",
    "/torch/_inductor/compile_fx.py",
    "/torch/utils/cpp_extension.py",
    "/triton/compiler/",
)


def _profiler() -> Profiler | None:
    pipeline = runtime.started()
    return pipeline.attachment(Profiler.of) if pipeline else None


class ProfCallProbe(Probe):
    name, counts = "calls", "activity"

    def progress(self) -> int:
        return profiler.calls() if (profiler := _profiler()) else 0

    def seconds(self) -> dict[str, float]:
        return profiler.seconds() if (profiler := _profiler()) else {}


class ImportProbe(Probe):
    """Counts imports as progress, because they can take minutes on a shared file system."""

    name, counts = "imports", "work"

    def progress(self) -> int:
        return len(sys.modules)


def _place_in_model(innermost_first: list[frames.FrameSnapshot]) -> object:
    """The module that is being called, or the line of a compiled graph. None outside a model."""
    for frame in innermost_first:
        code = frame.f_code
        if code.co_name == "_wrapped_call_impl" and code.co_filename.endswith(_MODULE_FILE):
            return next(iter(frames.locals_in(stacks.training_thread(), code, "self", id)), None)
        if any(part in code.co_filename for part in _COMPILED_GRAPHS):
            return code, frame.f_lasti
    return None


class WorkProbe(Probe):
    """Counts batches and passes as progress, as in an evaluation or in gradient accumulation.

    The timed calls count them. While that count stands still, as in one long pass, samples of the
    stack show whether the worker moves from one module to another.
    """

    name, counts = "work", "work"

    def __init__(self) -> None:
        self._is_still = False
        self._place: object = None
        self._places_seen = 0

    def progress(self) -> int:
        return tracker.current.calls + self._places_seen

    def sample(self) -> None:
        if self._is_still:
            before, self._place = self._place, _place_in_model(stacks.training_stack())
            self._places_seen += self._place not in (None, before)

    def read(self, moment: Moment) -> LongTask | None:
        self._is_still = moment.idle_s >= messages.INTERVAL_S
        if not moment.idle_s:
            return None
        if tracker.current.state == tracker.CHECKPOINT:
            return LongTask("saving")
        files = {frame.f_code.co_filename for frame in stacks.training_stack()}
        is_compiling = any(part in file for file in files for part in _COMPILER)
        return LongTask("compiling") if is_compiling else None

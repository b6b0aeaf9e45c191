"""The probe that looks at the batches of about one step a second, and scales up to all steps."""

import sys
import time
import weakref
from collections import Counter, deque
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

from rankscope._base import names
from rankscope._model.parts.throughput import BatchSize
from rankscope._probes.probe import Moment, Probe
from rankscope._probes.throughput import parallelism, sizes
from rankscope._probes.throughput.sizes import Size
from rankscope._probes.timing import tracker
from rankscope._probes.timing.backward import world_size
from rankscope._probes.timing.export import StepExport
from rankscope._probes.timing.probe import PhaseProbe
from rankscope._probes.timing.split import StepGroup
from rankscope._probes.timing.tracker import FORWARD, NO_GRAD, STATE, WAITING
from rankscope._telemetry import runtime

_REMEMBERED = 16
_WAITS_IN_MODEL = (FORWARD | WAITING, NO_GRAD | WAITING)
# The first steps are all looked at. While batches keep one size, ever fewer are.
_FIRST_STEPS, _STEADY_GAP_S = 8, 4.0
# Looking stops in a step with so many more batches than the last, as it is probably evaluating.
_EVALUATION_FACTOR, _MAX_BATCHES = 4, 1024


def _sum(found: Sequence[Size]) -> Size:
    columns = ([each[at] for each in found] for at in range(2))
    return Size(*(None if None in each else sum(filter(None, each)) for each in columns))


def _mean(values: Sequence[int | None]) -> float | None:
    known = [value for value in values if value is not None]
    return (fmean(known) or None) if 2 * len(known) > len(values) else None


class _StepBatches:
    """What one step drew from its loaders, and gave to its model. It runs on the job's thread."""

    def __init__(self, most: int, is_training: bool) -> None:
        self.drawn: list[Size] = []
        self.given: list[Size] = []
        self.generated: list[Size] = []
        self.parts: int | None = None
        self.model: Callable[[], Any] = lambda: None
        self.is_too_long = False
        self._most, self._is_training = most, is_training
        self._passes: int | None = None
        self._passes_before = tracker.current.backward_passes
        self._by_iterator: Counter[int] = Counter()
        self._is_evaluated: bool | None = None
        """Whether the latest batch has gone only through passes without gradients, if any."""
        self._has_several_models = False

    def listen(self, is_on: bool) -> None:
        current, change = tracker.current, set.add if is_on else set.discard
        change(current.on_batch, self._note_batch)
        change(current.before_forward, self._note_pass)
        change(current.on_generated, self._note_generated)

    def _drop_evaluated(self) -> None:
        if self._is_evaluated and self.drawn:
            self.drawn.pop()
        self._is_evaluated = None

    def _note_batch(self, iterator: Any, batch: Any) -> None:
        self._drop_evaluated()
        if len(self.drawn) >= self._most:
            self.is_too_long = True
            self.listen(False)
        elif hasattr(iterator, "_index_sampler"):  # What a queue gives need not be a batch.
            self._by_iterator[id(iterator)] += 1
            declared = getattr(iterator._index_sampler, "batch_size", None)
            self.drawn.append(sizes.of_batch(batch, declared if type(declared) is int else None))
            self.parts = self.parts or parallelism.of_loader(iterator)

    def _note_pass(self, model: Any, args: Any, kwargs: Any) -> None:
        current = tracker.current
        if self._is_training and current.state != FORWARD:
            self._is_evaluated = self._is_evaluated is not False
            return
        self._is_evaluated = False
        # Further passes before the next backward pass are given the same samples, or features.
        if current.backward_passes != self._passes and len(self.given) < _MAX_BATCHES:
            self._passes = current.backward_passes
            self._has_several_models |= self.model() not in (None, model)
            self.model = weakref.ref(model)
            self.given.append(Size() if self.drawn else sizes.of_batch((*args, kwargs)))

    def _note_generated(self, model: Any, arguments: Any, output: Any) -> None:
        if isinstance(model, sys.modules["torch"].nn.Module):
            self.model = weakref.ref(model)
        self.generated.append(sizes.of_generated(model, arguments, output))

    @property
    def holds_evaluation(self) -> bool:
        """Training draws a batch for each backward pass, and perhaps one ahead."""
        passes = max(tracker.current.backward_passes - self._passes_before, 1)
        return self._is_training and max(self._by_iterator.values(), default=0) > passes + 1

    def size(self, has_loader: bool) -> Size:
        if self.generated:
            return _sum(self.generated)
        if self.drawn or has_loader:  # Several steps may share one batch.
            return _sum(self.drawn)
        return _sum(self.given) if self.given and not self._has_several_models else Size()


class ThroughputProbe(Probe):
    name = "throughput"

    def __init__(self, phases: PhaseProbe) -> None:
        self._phases, self._iterations = phases, phases.iterations
        self._step: _StepBatches | None = None
        self._is_asked, self._world_size = False, 0
        self._forget()
        phases.on_restart.append(self._forget)
        phases.on_steps.append(self._note_steps)

    def _forget(self, is_trial: bool = False) -> None:
        self._sizes: deque[Size] = deque(maxlen=_REMEMBERED)
        self._most_batches, self._steps_without_batch = _MAX_BATCHES, _REMEMBERED
        self._parts: int | None = None
        self._may_be_split = self._waits_in_model = True
        self._model_id, self._is_batch_first, self._due = 0, True, 0.0
        if not is_trial:
            self._counted, self._totals = 0, {names.SAMPLES: 0.0, names.TOKENS: 0.0}

    def _begin(self) -> None:
        self._step = _StepBatches(self._most_batches, not tracker.current.is_iterating)
        self._step.listen(True)
        self._iterations.call_at_next(self._end)

    def _end(self) -> None:
        step, self._step, self._is_asked = self._step, None, False
        assert step
        step.listen(False)
        if step.is_too_long:
            self._most_batches = min(2 * self._most_batches, _MAX_BATCHES)
            return
        if step.holds_evaluation:
            return
        if step.drawn:
            self._most_batches = min(_EVALUATION_FACTOR * len(step.drawn), _MAX_BATCHES)
        self._steps_without_batch = 0 if step.drawn else self._steps_without_batch + 1
        self._learn_setup(step)
        size = step.size(has_loader=self._steps_without_batch < _REMEMBERED)
        is_by_shape = not (step.drawn or step.generated)
        self._sizes.append(
            Size(None, size.tokens) if is_by_shape and not self._is_batch_first else size
        )
        if len(self._sizes) < _FIRST_STEPS:
            self._is_asked = True
            self._begin()
        elif len(set(self._sizes)) == 1:
            self._due = time.monotonic() + _STEADY_GAP_S

    def _learn_setup(self, step: _StepBatches) -> None:
        if (model := step.model()) is not None and id(model) != self._model_id:
            self._model_id, self._parts = id(model), parallelism.of_model(model)
            layouts = (vars(each).get("batch_first") for each in model.modules())
            self._is_batch_first = not any(each is False for each in layouts)
            self._may_be_split = parallelism.may_be_split(model)
        self._parts = step.parts or self._parts
        self._world_size = world_size()  # The group may be gone by the time of the last export.

    def _note_steps(self, group: StepGroup) -> None:
        """The ranks of a split model wait for each other inside its forward pass."""
        self._waits_in_model = any(state & STATE in _WAITS_IN_MODEL for state in group.states)

    def _data_parallel_size(self) -> int | None:
        is_split = self._may_be_split or self._waits_in_model or self._phases.has_transfers()
        return self._parts or parallelism.of_world(self._world_size, runs_whole_model=not is_split)

    def read(self, moment: Moment) -> BatchSize | None:
        if not self._is_asked and time.monotonic() >= self._due:
            self._is_asked = True
            self._iterations.call_at_next(self._begin)
        if not (found := list(self._sizes)):
            return None
        part = BatchSize(len(found), _mean([s for s, _ in found]), _mean([t for _, t in found]))
        self._export(part)
        return part if part.samples or part.tokens else None

    def _export(self, part: BatchSize) -> None:
        if not (pipeline := runtime.started()):
            return
        steps, export = self._phases.timed_steps, pipeline.attachment(StepExport)
        new_steps, self._counted = max(steps - self._counted, 0), steps
        for name, unit, each_step in (
            (names.SAMPLES, "{sample}", part.samples),
            (names.TOKENS, "{token}", part.tokens),
        ):
            if each_step:
                self._totals[name] += new_steps * each_step
                export.total(name, unit, round(self._totals[name]))
        if any(self._totals.values()) and (size := self._data_parallel_size()):
            export.gauge(names.DATA_PARALLEL_SIZE, size)

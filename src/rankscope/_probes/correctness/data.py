"""Hashes of the inputs and losses of a few steps, to be compared among data-parallel peers."""

import sys
import time
import weakref
import zlib
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from rankscope._instruments import accelerator
from rankscope._model.parts.data import STEPS_SAMPLED, DataSample, DataSamples
from rankscope._model.parts.replicas import PeerGroup
from rankscope._probes import batches
from rankscope._probes.correctness import checksums, graph
from rankscope._probes.correctness.layout import Layout, data_parallel_ranks, peer_group
from rankscope._probes.correctness.loss import Losses
from rankscope._probes.probe import Moment, Probe
from rankscope._probes.timing import tracker
from rankscope._probes.timing.steps import StepProbe

# Samples begin at these steps, and then at each multiple of the last. The early ones are close
# together because it takes a few steps to find a model that is not DDP's.
_FIRST_STEPS = (0, 8, 32, 128, 512, 2048)
_MAX_LEAVES, _MAX_TEXT, _MAX_CALLS = 16, 4096, 2048
_MIN_VARIED = 3
_DROPOUT_RATES = ("dropout", "attention_dropout", "dropout_p", "drop_prob")


def digest(values: object) -> int:
    return zlib.crc32(repr(values).encode(errors="replace")) or 1


def hash_leaves(batch: Any, deliver: Callable[[list[int]], None]) -> None:
    """Deliver one hash for each leaf of a batch, which for a device's tensors happens later.

    Single numbers are left out. A batch's index would make constant data look varied.
    """
    if checksums.is_traced() or accelerator.is_capturing():
        return
    scalars, plain = [], []
    leaves = (leaf for _, leaf in batches.leaves(batch) if not isinstance(leaf, int | float))
    for leaf in islice((each for each in leaves if getattr(each, "ndim", 1)), _MAX_LEAVES):
        if (tensor := checksums.readable(leaf)) is not None:
            scalars.append(checksums.fingerprint(tensor))
        elif isinstance(leaf, str | bytes):
            plain.append(digest(leaf[:_MAX_TEXT]))
        elif not isinstance(leaf, sys.modules["torch"].Tensor):  # It is a NumPy array.
            plain.append(zlib.crc32(leaf.flat[:: leaf.size // _MAX_TEXT | 1].tobytes()))
    if scalars:
        checksums.read_all(scalars, lambda values: deliver(values + plain))
    elif plain:
        deliver(plain)


def _shapes(batch: Any) -> set[tuple[int, ...]]:
    """Labels and other vectors are left out: their shape is the same for a slice of a sequence."""
    tensors = (tensor for _, tensor in batches.tensors(batch) if not tensor.is_nested)
    return {tuple(tensor.shape) for tensor in tensors if tensor.ndim > 1}


def _has_dropout(model: Any) -> bool:
    for module in model.modules():
        names = ("p", *_DROPOUT_RATES) if "Drop" in type(module).__name__ else _DROPOUT_RATES
        rates = (vars(module).get(name) for name in names)
        if module.training and any(type(rate) is float and rate > 0 for rate in rates):
            return True
    return False


@dataclass
class _Step:
    batch: int = 0
    batch_shapes: frozenset[tuple[int, ...]] = frozenset()
    fed_at: float = 0.0
    """When the data-parallel model was called, with gradients."""
    is_batch_whole: bool = False
    inputs: int = 0
    loss: float | None = None

    def note_batch(self, hashes: list[int]) -> None:
        self.batch = digest(hashes)

    def note_inputs(self, hashes: list[int]) -> None:
        self.inputs = digest(hashes)


class DataProbe(Probe):
    name = "data"

    def __init__(self, steps: StepProbe, layout: Layout) -> None:
        self._steps, self._layout = steps, layout
        self._first = 0
        self._sampled: dict[int, _Step] = {}
        self._incomplete: deque[dict[int, _Step]] = deque(maxlen=4)
        """The runs of steps whose hashes or losses have not all arrived."""
        self._samples: deque[DataSample] = deque(maxlen=2)
        self._group: PeerGroup | None = None
        self._model: Callable[[], Any] = lambda: None
        self._has_dropout = False
        self._splits_work: bool | None = None
        self._sampler, self._is_iterable = "", False
        self._begin()

    def _begin(self) -> None:
        self._sampled = {self._first + each: _Step() for each in range(STEPS_SAMPLED)}
        self._incomplete.append(self._sampled)
        self._calls = 0
        tracker.current.on_batch.add(self._on_batch)
        for listeners in (tracker.current.before_forward, self._layout.before_forward):
            listeners.add(self._on_forward)
        self._steps.call_at(self._first + STEPS_SAMPLED, self._end)

    def _stop_listening(self) -> None:
        tracker.current.on_batch.discard(self._on_batch)
        for listeners in (tracker.current.before_forward, self._layout.before_forward):
            listeners.discard(self._on_forward)

    def _end(self) -> None:
        self._stop_listening()
        count, every = self._steps.count, _FIRST_STEPS[-1]
        later = (each for each in _FIRST_STEPS if each > count)
        self._first = next(later, (count // every + 1) * every)
        self._steps.call_at(self._first, self._begin)

    def _open_step(self) -> _Step | None:
        self._calls += 1
        if self._calls > _MAX_CALLS:  # The job is evaluating, or does not train at all.
            self._stop_listening()
        step = self._sampled.get(self._steps.progress())
        return None if step is None or step.fed_at else step

    def _on_batch(self, source: Any, batch: Any) -> None:
        """Of several batches, the last one before the forward pass is kept."""
        if (step := self._open_step()) and self._layout.models():
            step.batch_shapes = frozenset(_shapes(batch))
            hash_leaves(batch, step.note_batch)
            if (sampler := getattr(source, "_index_sampler", None)) is not None:
                self._sampler = type(getattr(sampler, "sampler", sampler)).__name__
            self._is_iterable = bool(getattr(source, "_dataset_kind", 0))

    def _on_forward(self, model: Any, args: Any, kwargs: Any) -> None:
        step = self._open_step()
        if step is None or len(ranks := data_parallel_ranks(model) or ()) < 2:
            return
        if not sys.modules["torch"].is_grad_enabled():
            step.batch_shapes = frozenset()  # That batch was for an evaluation.
            return
        if self._model() is None:
            self._model, self._group = weakref.ref(model), peer_group(ranks)
            self._has_dropout, self._splits_work = _has_dropout(model), None
            tracker.current.before_backward.add(self._on_backward)
        if self._group == peer_group(ranks):
            step.fed_at = time.time()
            step.is_batch_whole = bool(step.batch_shapes & _shapes((args, kwargs)))
            hash_leaves((args, kwargs), step.note_inputs)

    def _on_backward(self, roots: Sequence[Any]) -> None:
        tracker.current.before_backward.discard(self._on_backward)
        self._splits_work = not roots or graph.splits_work(roots)

    def on_losses(self, losses: Losses) -> None:
        firsts = dict(reversed(losses))
        for sampled in list(self._incomplete):
            for count, step in sampled.items():
                step.loss = firsts.get(count) if step.loss is None else step.loss
            if all(step.inputs and step.loss is not None for step in sampled.values()):
                self._incomplete.remove(sampled)
                self._add_sample(min(sampled), list(sampled.values()))

    def _add_sample(self, first: int, steps: list[_Step]) -> None:
        if len({step.inputs for step in steps}) >= _MIN_VARIED:  # Else it is synthetic data.
            is_varied = len({step.batch for step in steps}) >= _MIN_VARIED
            is_whole = is_varied and all(step.is_batch_whole for step in steps)
            sample = DataSample(
                first,
                digest([step.inputs for step in steps]),
                0 if self._has_dropout else digest([step.loss for step in steps]),
                digest([step.batch for step in steps]) if is_whole else 0,
                round(steps[0].fed_at, 2),
            )
            self._samples.append(sample)

    def read(self, moment: Moment) -> DataSamples | None:
        if not (self._group and self._samples and self._splits_work is False):
            return None
        return DataSamples(self._group, list(self._samples), self._sampler, self._is_iterable)

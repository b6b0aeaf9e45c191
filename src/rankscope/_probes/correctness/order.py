"""Whether a loader that should shuffle begins each epoch with the same batches."""

import time
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from rankscope._base.interpreter import dynamo, patching
from rankscope._instruments import prof
from rankscope._model.parts.data import EpochOrder
from rankscope._probes.correctness.data import hash_leaves
from rankscope._probes.probe import Moment, Probe
from rankscope._probes.timing import tracker
from rankscope._probes.timing.steps import StepProbe

_RANDOM_SAMPLERS = {"RandomSampler", "SubsetRandomSampler", "WeightedRandomSampler"}
_BATCHES, _MIN_VARIED = 8, 4
_MIN_SAMPLES = 32  # A smaller dataset may repeat its order by chance.
_MAX_LOADERS, _MAX_SAMPLERS, _MAX_PASSES_WATCHED = 8, 4, 256


def _shuffler(loader: Any) -> Any:
    """The sampler or dataset that claims to shuffle, or None."""
    if loader._dataset_kind:
        return loader.dataset if _own(loader.dataset, "shuffle") is True else None
    if (size := _length(loader.dataset)) is None or size < _MIN_SAMPLES:
        return None
    for sampler in _samplers(loader):
        kinds = {kind.__name__ for kind in type(sampler).__mro__}
        if kinds & _RANDOM_SAMPLERS or _own(sampler, "shuffle") is True:
            return sampler
    return None


def _samplers(loader: Any) -> list[Any]:
    """They may wrap one another. The outermost comes first."""
    found: list[Any] = []
    sampler = loader._index_sampler
    while sampler is not None and len(found) < _MAX_SAMPLERS:
        found.append(sampler)
        inner = (_own(sampler, name) for name in ("batch_sampler", "sampler"))
        sampler = next((each for each in inner if each is not None), None)
    return found


def _batches_in_epoch(loader: Any) -> int | None:
    """A job's own sampler is not asked, as it may shuffle its data in order to count them."""
    counters = (getattr(type(each), "__len__", None) for each in _samplers(loader))
    packages = {getattr(each, "__module__", "").partition(".")[0] for each in counters}
    return _length(loader._index_sampler) if packages <= {"torch", "accelerate"} else None


def _own(owner: Any, name: str) -> Any:
    return getattr(owner, "__dict__", {}).get(name)


def _length(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        return None


@dataclass
class _Epoch:
    iterator: weakref.ref[Any]
    step: int
    passes_before: int
    length: int | None
    given_epoch: object
    """What `set_epoch` was last given."""
    began_at: float = field(default_factory=time.time)
    drawn: int = 0
    passes: int = 0
    """How many backward passes have come straight after one of its batches."""
    hashes: list[list[int]] = field(default_factory=list)

    @property
    def wanted(self) -> int:
        return min(self.length or _BATCHES, _BATCHES)

    @property
    def is_trained_on(self) -> bool:
        """One pass is not enough, as training may go on after an evaluation's last batch."""
        return self.passes > 1

    def repeats(self, earlier: "_Epoch") -> bool:
        """One leaf is enough, such as the labels, since augmentation changes the others."""
        mine, theirs = (zip(*each.hashes, strict=False) for each in (self, earlier))
        varied = min(self.wanted, _MIN_VARIED)
        return any(a == b and len(set(a)) >= varied for a, b in zip(mine, theirs, strict=False))


@dataclass
class _Loader:
    owner: weakref.ref[Any]
    """The dataset, or the loader if the dataset cannot be weakly referenced."""
    sampler: str
    epoch: _Epoch | None = None
    earlier: _Epoch | None = None
    repeats_needed: int = 0
    is_judged: bool = False


class OrderProbe(Probe):
    name = "order"

    def __init__(self, steps: StepProbe) -> None:
        self._steps = steps
        self._loaders: list[_Loader] = []
        self._latest: _Epoch | None = None
        """The epoch that the latest batch came from, until a backward pass follows."""
        self._repeat: EpochOrder | None = None
        patching.when_imported("torch.utils.data.dataloader", self._hook)

    def on_trial(self, first_step: int) -> None:
        """A new model may rightly see the order that the one before it saw."""
        for each in self._loaders:
            each.earlier = None
            each.epoch = each.epoch if each.epoch and each.epoch.step >= first_step else None

    def _hook(self, module: ModuleType) -> None:
        @dynamo.never_compiled
        def after(iterator: Any, loader: Any) -> None:
            if not (self._repeat or prof.compiling()):
                dynamo.eagerly(self._begin_epoch, iterator, loader)

        patching.observe(module.DataLoader, "__iter__", after=after)

    def _find(self, loader: Any, sampler: str) -> _Loader:
        owner = loader.dataset if type(loader.dataset).__weakrefoffset__ else loader
        for each in self._loaders:
            if each.owner() is owner and each.sampler == sampler:
                return each
        self._loaders = [*self._loaders[-_MAX_LOADERS:], _Loader(weakref.ref(owner), sampler)]
        return self._loaders[-1]

    def _begin_epoch(self, iterator: Any, loader: Any) -> None:
        if (shuffler := _shuffler(loader)) is None:
            return
        known = self._find(loader, type(shuffler).__name__)
        self._judge(known)
        if known.is_judged:
            return
        if (last := known.epoch) and last.is_trained_on and not known.earlier:
            # A warm-up or a search for the learning rate begins an epoch, and does not finish it.
            is_whole = (
                last.length
                and tracker.current.backward_passes - last.passes_before >= 0.9 * last.length
            )
            known.earlier, known.repeats_needed = last, 1 if is_whole else 2
        length = _batches_in_epoch(loader)
        place = (
            self._steps.progress(),
            tracker.current.backward_passes,
            length,
            _own(shuffler, "epoch"),
        )
        known.epoch = _Epoch(weakref.ref(iterator), *place)
        tracker.current.on_batch.add(self._on_batch)

    def _on_batch(self, source: Any, batch: Any) -> None:
        epochs = [each.epoch for each in self._loaders if each.epoch and self._is_open(each.epoch)]
        self._latest = next((each for each in epochs if each.iterator() is source), None)
        if (epoch := self._latest) and epoch.drawn < epoch.wanted:
            epoch.drawn += 1
            hash_leaves(batch, epoch.hashes.append)
        if self._latest:
            tracker.current.before_backward.add(self._on_backward)
        if not epochs:
            tracker.current.on_batch.discard(self._on_batch)

    def _is_open(self, epoch: _Epoch) -> bool:
        if (
            epoch.iterator() is None
            or tracker.current.backward_passes - epoch.passes_before > _MAX_PASSES_WATCHED
        ):
            return False
        return epoch.drawn < epoch.wanted or not epoch.is_trained_on

    def _on_backward(self, roots: Sequence[Any]) -> None:
        tracker.current.before_backward.discard(self._on_backward)
        if self._latest:
            self._latest.passes += 1
            self._latest = None
            for each in self._loaders:
                self._judge(each)

    def _judge(self, known: _Loader) -> None:
        epoch, earlier = known.epoch, known.earlier
        if not (epoch and earlier and epoch.is_trained_on) or epoch is earlier:
            return
        if not len(epoch.hashes) == len(earlier.hashes) == epoch.wanted > 1:
            known.earlier = earlier if len(earlier.hashes) == earlier.wanted else None
            return
        known.epoch, known.repeats_needed = None, known.repeats_needed - 1
        is_same = epoch.repeats(earlier)
        known.is_judged = not (is_same and known.repeats_needed)
        if is_same and known.is_judged:
            is_unset = epoch.given_epoch is not None and epoch.given_epoch == earlier.given_epoch
            self._repeat = EpochOrder(known.sampler, epoch.step, epoch.began_at, is_unset)

    def read(self, moment: Moment) -> EpochOrder | None:
        return self._repeat

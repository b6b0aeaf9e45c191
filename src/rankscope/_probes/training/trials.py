"""Telling when a process has gone on to another model, from the optimizers that it steps.

Parameters are known by their address and version. A weak reference to one would make
`torch.utils.swap_tensors` fail, and an attribute on it would be saved in checkpoints.
"""

import math
import time
import weakref
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

# An optimizer that was made before a trial began, and first steps this early, belongs to that
# trial, as a GAN's second one does.
_JOINS_WITHIN = 16
# If the model before is trained again within this many steps, the other was an inner loop.
_BRIEF = 32
_MAX_LEFT, _MAX_PARAMETERS = 8, 2**16


def _parameters(optimizer: Any) -> Iterator[Any]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


def _address(parameter: Any) -> tuple[int, int]:
    return id(parameter), parameter._cdata


def version_of(parameter: Any) -> int:
    """It rises with each change in place. A tensor made in inference mode has none."""
    try:
        return int(parameter._version)
    except (AttributeError, RuntimeError):
        return 0


@dataclass
class _Model:
    first_count: int
    optimizers: set[int] = field(default_factory=set)
    versions: dict[tuple[int, int], int] = field(default_factory=dict)
    """Of each parameter, after its first update. A new one at the same address has a lower one."""
    has_inner_loops: bool = False
    left_at: int = 0


class Change(NamedTuple):
    """Another trial begins, or with `left_at` an earlier one goes on."""

    left_at: int | None = None
    was_brief: bool = False


class Trials:
    def __init__(self) -> None:
        self.model = _Model(0)
        self.last_update: tuple[int, int] | None = None
        """The id and the version of the reference parameter, as the latest step left it."""
        self.unrecorded: list[Any] = []
        self._left: deque[_Model] = deque(maxlen=_MAX_LEFT)
        self._made_at: weakref.WeakKeyDictionary[Any, tuple[int, float]] = (
            weakref.WeakKeyDictionary()
        )

    def note_made(self, optimizer: Any, count: int) -> None:
        self._made_at[optimizer] = count, time.time()

    def made_at(self, optimizer: Any, count: int) -> float | None:
        """When the optimizer was made, if that was since the latest step."""
        made_count, at = self._made_at.get(optimizer, (None, None))
        return at if made_count == count else None

    def begin(self, count: int) -> None:
        self.model.left_at = count
        self._left.append(self.model)
        self.model = _Model(count)

    def were_weights_replaced(self, optimizer: Any) -> bool:
        """Whether they were loaded or initialised again since the latest step."""
        key, version = self.last_update or (0, 0)
        return any(id(p) == key and version_of(p) != version for p in _parameters(optimizer))

    def meet(self, optimizer: Any, count: int, is_restored: bool, is_alone: bool) -> Change | None:
        """Called before an update by an optimizer that is not known to be this trial's.

        `is_alone` says that the optimizer which has ended the steps so far no longer exists.
        """
        if earlier := next((each for each in self._left if id(optimizer) in each.optimizers), None):
            return self._return_to(earlier, count)
        model, change = self.model, None
        is_late = self.made_at(optimizer, count) is not None
        is_late |= count - model.first_count >= _JOINS_WITHIN
        if count > model.first_count and is_late and (is_alone or not model.has_inner_loops):
            is_trained = any(
                model.versions.get(_address(p), math.inf) <= version_of(p)
                for p in _parameters(optimizer)
            )
            if not is_trained or (not is_restored and self.were_weights_replaced(optimizer)):
                self.begin(count)
                change = Change()
        self.model.optimizers.add(id(optimizer))
        weakref.finalize(optimizer, self._forget, id(optimizer)).atexit = False
        self.unrecorded.append(weakref.ref(optimizer))
        return change

    def record_versions(self) -> None:
        """Called after an update, if `unrecorded` has anything."""
        versions = self.model.versions
        while self.unrecorded:
            if (optimizer := self.unrecorded.pop()()) and len(versions) < _MAX_PARAMETERS:
                versions.update((_address(p), version_of(p)) for p in _parameters(optimizer))

    def _return_to(self, earlier: _Model, count: int) -> Change:
        """Models that take turns are one trial from now on."""
        while self.model is not earlier:
            earlier.optimizers |= self.model.optimizers
            self.model = self._left.pop()
        was_brief = count - earlier.left_at < _BRIEF
        earlier.has_inner_loops |= was_brief
        return Change(earlier.left_at, was_brief)

    def _forget(self, key: int) -> None:
        for model in (self.model, *self._left):
            model.optimizers.discard(key)

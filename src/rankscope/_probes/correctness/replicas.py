"""Checksums of replicated parameters, taken at updates that all ranks agree on without talking.

A check runs as a backward pass begins. By then a sharded optimizer has gathered the last update,
and weights that were swapped for an evaluation are back.
"""

import functools
import math
import sys
import time
import zlib
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from rankscope._base.job import launch
from rankscope._instruments import accelerator
from rankscope._model.parts.replicas import Check, Replicas, ReplicaSet, Unsynced
from rankscope._probes.correctness import checksums, graph, replica_sets
from rankscope._probes.correctness.layout import (
    Layout,
    Wrapper,
    members_of,
    peer_group,
)
from rankscope._probes.correctness.replica_sets import Replicated, Share, Slice
from rankscope._probes.probe import Moment, Probe
from rankscope._probes.timing.steps import StepProbe

# The nodes of a large job post their statuses less often, so its checks are further apart.
_MIN_GAP_S, _MIN_GAP_S_IF_LARGE, _LARGE_JOB = 0.5, 2.0, 512
# The share of the job's time that checks may take. Long steps have more to spare, because the
# other probes cost the same whatever a step's length.
_BUDGET, _BUDGET_OF_LONG_STEPS, _LONG_STEP_S = 0.0003, 0.003, 0.2
_MAX_GAP = 256
"""In updates, unless the budget needs more."""
# Ranks report at different moments, so each keeps enough checks to have some in common.
_KEPT, _KEPT_S = 8, 5.0
_MAX_LOOKS_FOR_AVERAGING = 2000
_MAX_NAME = 80


def _power_of_two(at_most: float) -> int:
    return 1 << max(int(at_most), 1).bit_length() - 1


def next_check(update: int, step_s: float, cost_s: float, ranks: int = 1) -> int:
    """Checks fall on the multiples of a power of two.

    Each rank picks that power from its own timings. If they pick differently, the rarer checks are
    still among the more frequent ones.
    """
    budget = _BUDGET_OF_LONG_STEPS if step_s >= _LONG_STEP_S else _BUDGET
    min_gap_s = _MIN_GAP_S_IF_LARGE if ranks >= _LARGE_JOB else _MIN_GAP_S
    wanted = max(max(min_gap_s, cost_s / budget) / step_s, min(update / 32, _MAX_GAP / 2))
    gap = min(_power_of_two(2 * wanted), _power_of_two(update / 4))
    return (update // gap + 1) * gap


class _Record:
    """The checks of one set of parameters."""

    def __init__(self, found: Replicated) -> None:
        members = members_of(found.process_group)
        self.coverage, self.group = found.coverage, peer_group(members)
        self.names_them = sys.modules["torch.distributed"].get_rank() == members[0]
        self.names: dict[int, list[str]] = {}
        self._checks: deque[tuple[float, Check]] = deque(maxlen=4 * _KEPT)
        self._first: Check | None = None
        self._before: dict[int, tuple[int, int]] = {}

    def add(self, check: Check, sums: list[int]) -> None:
        text = "".join(map(checksums.shortened, sums))
        steps, digest = self._before.get(check.share, (-1, 0))
        check = check._replace(sums=text, steps_before=steps, sums_before=digest)
        self._before[check.share] = check.steps, zlib.crc32(text.encode())
        self._checks.append((time.monotonic(), check))
        if self.coverage == "outside" and not (self._first and self._first.share == check.share):
            self._first = check

    def checks(self) -> list[Check]:
        since, checks = time.monotonic() - _KEPT_S, list(self._checks)
        kept = [check for at, check in checks[:-_KEPT] if at >= since]
        kept += [check for _, check in checks[-_KEPT:]]
        return [self._first, *kept] if self._first and self._first not in kept else kept


class _Model:
    """The updates of one DDP, or of the job's DTensors."""

    def __init__(self, number: int, step: int) -> None:
        self.number, self.step = number, step
        self.update, self.due = -1, 0
        self.records: dict[tuple[str, int], _Record] = {}
        self.last_pass: Unsynced | None = None
        self.unsynced: tuple[Unsynced, int, float] | None = None
        """How, at which step and when a step first ended with gradients that were not reduced."""
        self.is_rewritten = False
        self.looks_left = _MAX_LOOKS_FOR_AVERAGING
        self.sum_after_step: Any = None
        self._checked = 0, time.perf_counter()
        self._cost_s = math.inf

    def schedule(self, began: float) -> None:
        """The cheapest check so far stands for all, as one may have been preempted."""
        now, (update, at) = time.perf_counter(), self._checked
        self._cost_s, self._checked = min(self._cost_s, now - began), (self.update, now)
        step_s = (now - at) / max(self.update - update, 1)
        self.due = next_check(self.update, step_s, self._cost_s, launch.number("WORLD_SIZE") or 1)


class ReplicaProbe(Probe):
    name = "replicas"

    def __init__(self, steps: StepProbe, layout: Layout) -> None:
        self._steps, self._layout = steps, layout
        self._models: dict[Wrapper, _Model] = {}
        self._dtensors = _Model(-1, -1)
        self._wrappers: object = None
        self._splits_work: bool | None = None

    def on_backward(self, roots: Sequence[Any], step: int) -> None:
        if self._wrappers is not (wrappers := self._layout.wrappers):
            self._wrappers, self._splits_work = wrappers, None
            known = self._models
            self._models = {w: known.get(w) or _Model(w.number, step) for w in wrappers.values()}
        for wrapper, model in self._models.items():
            self._follow(wrapper, model, roots, step)
        if (model := self._dtensors).step != step:
            model.step = model.update = step
            if step >= model.due:
                self._check(model, lambda: replica_sets.of_dtensors(self._layout))

    def _follow(self, wrapper: Wrapper, model: _Model, roots: Sequence[Any], step: int) -> None:
        """Reductions are counted too, so that a rank that alone skips a step stays comparable."""
        before, is_new_step = model.last_pass, step != model.step
        if is_new_step or before is None or wrapper.forward != "bypass":
            model.last_pass = wrapper.forward
        is_repeat = not is_new_step and before is None and wrapper.forward == "bypass"
        wrapper.forward = "bypass"
        if is_repeat and model.update >= 0:  # A second pass over one graph, or another model's.
            model.last_pass = None
            return
        if is_new_step and before:
            model.unsynced = model.unsynced or (before, model.step, time.monotonic())
            self._look_for_averaging(wrapper, model, step)
        if is_new_step or before is None:
            model.step, model.update = step, model.update + 1
            if model.update >= model.due:
                self._check(model, lambda: self._sets_of(wrapper, roots))

    def _sets_of(self, wrapper: Wrapper, roots: Sequence[Any]) -> list[Replicated]:
        if (group := wrapper.process_group()) is None or len(members_of(group)) < 2:
            return []
        found = replica_sets.of_wrapper(wrapper, group)
        is_only_group = all(each.process_group() is group for each in self._models)
        if wrapper is next(iter(self._models)) and is_only_group:
            outside = replica_sets.outside_wrappers(self._layout, group)
            if outside.parameters and self._splits_work is None:
                self._splits_work = not roots or graph.splits_work(roots)
            found += [] if self._splits_work else [outside]
        return found

    def _may_look(self) -> bool:
        is_busy = checksums.is_traced() or accelerator.is_capturing()
        return not (is_busy or self._layout.trains_locally)

    def _check(self, model: _Model, find: Callable[[], list[Replicated]]) -> None:
        began = time.perf_counter()
        try:
            for found in find() if self._may_look() else ():
                if found.parameters:
                    self._check_share(model, found)
        finally:
            model.schedule(began)

    def _check_share(self, model: _Model, found: Replicated) -> None:
        cut = replica_sets.first_elements if found.coverage == "outside" else replica_sets.shares
        if not (shares := cut(found.parameters)):
            return
        # The multiples of a power of two reach every remainder of an odd number.
        share = shares[model.update % (len(shares) | 1) % len(shares)]
        slices = [each for each in share.slices if checksums.readable(each.parameter) is not None]
        if not slices:
            return
        share = Share(share.digest + len(slices), slices)
        key = found.coverage, id(found.process_group)
        record = model.records[key] = model.records.get(key) or _Record(found)
        if record.names_them and share.digest not in record.names:
            record.names[share.digest] = self._names(slices)
        collectives = 0
        with suppress(RuntimeError):  # Some backends, such as MPI, do not count them.
            collectives = found.process_group._get_sequence_number_for_group()
        rates, now = self._rates(slices[0].parameter), round(time.time(), 2)
        check = Check(model.update, collectives, share.digest, model.step, "", rates, -1, 0, now)
        checksums.read_all(
            [_checksum(each) for each in slices], functools.partial(record.add, check)
        )

    def _rates(self, parameter: Any) -> tuple[float, ...]:
        optimizer = self._layout.optimizer_of(parameter)
        rates = [group.get("lr") for group in optimizer.param_groups[:4]] if optimizer else []
        return tuple(float(rate) for rate in rates if isinstance(rate, int | float))

    def _names(self, slices: Sequence[Slice]) -> list[str]:
        names = {key: name for each in self._models for key, name in each.names.items()}
        if any(id(each.parameter) not in names for each in slices):
            for model in self._layout.models():
                for name, parameter in getattr(model, "module", model).named_parameters():
                    # The outermost model gives the longest name.
                    names[id(parameter)] = max(name, names.get(id(parameter), ""), key=len)
        shapes = (f"a parameter of shape {list(each.parameter.shape)}" for each in slices)
        known = (names.get(id(each.parameter), "")[-_MAX_NAME:] for each in slices)
        return [f"`{name}`" if name else shape for name, shape in zip(known, shapes, strict=True)]

    def _look_for_averaging(self, wrapper: Wrapper, model: _Model, step: int) -> None:
        """While DDP is not reducing, see whether the weights change between two steps."""

        def checksum() -> Any:
            is_checked = model.records and self._may_look()
            parameters = wrapper.parameters() if is_checked else ()
            first = next((each for each in parameters if each.requires_grad), None)
            if checksums.readable(first) is None:
                return None
            return _checksum(replica_sets.first_elements([first])[0].slices[0])

        def compare(sums: list[int]) -> None:
            model.is_rewritten |= sums[0] != sums[1]

        def after_step() -> None:
            model.sum_after_step = checksum() if model.last_pass else None

        earlier, model.sum_after_step = model.sum_after_step, None
        if earlier is not None and (now := checksum()) is not None:
            checksums.read_all([earlier, now], compare)
        if model.looks_left and not model.is_rewritten:
            model.looks_left -= 1
            self._steps.call_at(step + 1, after_step)

    def read(self, moment: Moment) -> Replicas | None:
        sets = [
            _described(model, record, checks)
            for model in (*list(self._models.values()), self._dtensors)
            for record in list(model.records.values())
            if (checks := record.checks())
        ]
        return Replicas(sets) if sets else None


def _checksum(part: Slice) -> Any:
    return checksums.exact(checksums.readable(part.parameter), part.start, part.length)


def _described(model: _Model, record: _Record, checks: list[Check]) -> ReplicaSet:
    names = {c.share: record.names[c.share] for c in checks if c.share in record.names}
    found = ReplicaSet(model.number, record.coverage, record.group, checks, names)
    if model.unsynced and record.coverage == "wrapped":
        found.unsynced_by, found.unsynced_at, since = model.unsynced
        found.unsynced_s = round(time.monotonic() - since, 1)
    found.is_rewritten = model.is_rewritten
    return found

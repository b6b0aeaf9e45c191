"""Finding what grows, by counting this process's containers and tensors three times.

Only ids and numbers are kept from one count to the next, so nothing lives longer for it.
"""

import os
import sys
import time
from collections import Counter, OrderedDict, deque
from collections.abc import Iterable
from contextlib import nullcontext
from itertools import islice
from typing import Any, NamedTuple, cast

from rankscope._base.system.pages import private_bytes, resident_bytes
from rankscope._instruments import accelerator
from rankscope._model.parts.memory import Census, Holder
from rankscope._probes.memory import names, sizes
from rankscope._probes.memory.heap import CONTAINERS, Heap, length_of
from rankscope._probes.memory.names import Name, Namer
from rankscope._probes.memory.sizes import Group, Scale

_LONG, _MAX_WRAPPERS = 2_000, 4
_MAX_TENSORS, _MAX_GROWING, _ITEMS_WEIGHED = 20_000, 32, 8
_ITEM_BUDGET, _GRAPH_BUDGET, _WEIGHING_S = 3_000, 20_000, 0.1


class _Count(NamedTuple):
    step: int
    lengths: dict[int, int]
    tensor_bytes: Counter[tuple[Group, tuple[int, ...]]]
    tensor_counts: Counter[Group]
    variables: dict[Name, int]
    """The bytes of each variable that is one tensor, array or text."""
    sequence_number: int
    """Of the next node that autograd makes."""


def _variable_bytes(value: Any) -> int:
    if sizes.is_tensor(kind := type(value)):
        return sizes.storage_of(value)[1]
    if sizes.is_array(kind):
        return int(value.nbytes)
    return (
        sizes.own_bytes(value)
        if kind.__module__ in ("builtins", "_io", "array")
        and not length_of(kind)
        and kind is not type
        else 0
    )


def _count(heap: Heap, step: int) -> _Count:
    weights: Counter[tuple[Group, tuple[int, ...]]] = Counter()
    counts: Counter[Group] = Counter()
    storages = set()
    for tensor in heap.tensors if len(heap.tensors) <= _MAX_TENSORS else ():
        address, size = sizes.storage_of(tensor)
        if size and address not in storages:
            storages.add(address)
            weights[group := sizes.group_of(tensor), sizes.shape_of(tensor)] += size
            counts[group] += 1
    variables = {name: _variable_bytes(value) for name, value in names.variables()}
    number = getattr(sys.modules.get("torch.autograd"), "_get_sequence_nr", int)()
    return _Count(step, heap.lengths, weights, counts, variables, number)


class _Found(NamedTuple):
    holder: Holder
    value: Any = None
    """What is to be named."""


def _heaviest(scale: Scale, factor: float, value: Any) -> list[_Found]:
    """For the host and the device, the sort of thing that weighs most, with the whole weight."""
    found = []
    for on_device in (False, True):
        groups = {
            group: size for group, size in scale.bytes.items() if group.on_device == on_device
        }
        if total := sum(groups.values()):
            group = max(groups, key=groups.__getitem__)
            known = group if group in scale.counts else group._replace(on_device=True)
            count, shape = round(scale.counts[known] * factor), scale.shapes.get(known)
            kind = cast(Any, group.kind)
            holder = Holder(kind, int(total * factor), count, group.type, shape, on_device)
            found.append(_Found(holder, value))
    return found


def _newest(container: Any, most: int) -> list[Any]:
    if issubclass(kind := type(container), dict):
        base: Any = OrderedDict if issubclass(kind, OrderedDict) else dict
        return list(islice(reversed(base.values(container)), most))
    base = next(base for base in CONTAINERS if issubclass(kind, base))
    return list(islice(getattr(base, "__reversed__", base.__iter__)(container), most))


def _in_containers(heap: Heap, counts: list[_Count]) -> Iterable[_Found]:
    first, middle, last = (count.lengths for count in counts)
    growing = {
        key: each
        for each in heap.containers
        if (key := id(each)) in first and first[key] < middle.get(key, 0) <= last[key]
    }
    give_up_at = time.monotonic() + _WEIGHING_S
    for key in sorted(growing, key=lambda key: first[key] - last[key])[:_MAX_GROWING]:
        added, scale = last[key] - first[key], Scale()
        *items, oldest = _newest(growing[key], _ITEMS_WEIGHED + 1) or [None]
        if not items:  # Another thread has emptied it.
            continue
        # What the items share, such as the model, is weighed with the oldest and then left out.
        scale.restart(_ITEM_BUDGET)
        scale.weigh(oldest)
        scale.restart(0)
        weighed = 0
        for item in reversed(items):
            if weighed < 2 or time.monotonic() < give_up_at:
                scale.budget, weighed = _ITEM_BUDGET, weighed + 1
                scale.weigh(item)
        yield from _heaviest(scale, added / weighed, growing[key])


def _in_variables(counts: list[_Count]) -> Iterable[_Found]:
    """A value that is replaced by a larger one, as by `torch.cat`."""
    for name, value in dict(names.variables()).items():
        first, middle, last = (count.variables.get(name, 0) for count in counts)
        if 0 < first < middle < last and last - first < last / 2:
            scale = Scale()
            scale.restart(1)
            scale.weigh(value)
            for holder, _ in _heaviest(scale, 0, value)[-1:]:
                holder.bytes = last - first
                yield _Found(holder, value)


def _in_chained_graphs(heap: Heap, counts: list[_Count]) -> Iterable[_Found]:
    """A new tensor whose graph reaches back to earlier steps, as after `total += loss`."""
    first, middle, last = counts
    scale = Scale()
    scale.restart(_GRAPH_BUDGET)
    roots = [
        (node._sequence_nr(), tensor)
        for tensor in heap.tensors[:_MAX_TENSORS]
        if (node := sizes.graph_of(tensor)) is not None
    ]
    for number, tensor in sorted(roots, key=lambda root: -root[0]):
        if number < middle.sequence_number or scale.budget <= 0:
            return
        older = scale.weigh_graph(tensor, middle.sequence_number)
        if not older:
            continue
        scale.restart(scale.budget)
        group = sizes.group_of(tensor, "graphs")
        scale.note(group, 0, 0, sizes.shape_of(tensor))
        # A graph of only the last few steps is no leak, so it must reach beyond the first count.
        beyond = scale.weigh_nodes(older, group, first.sequence_number, 1.0)
        if beyond or scale.budget <= 0:
            factor = (last.step - first.step) / (middle.step - first.step)
            yield from _heaviest(scale, factor, tensor)


def _in_any_tensors(counts: list[_Count]) -> Iterable[_Found]:
    """Tensors that no one container holds, such as garbage that waits for the collector."""
    first, middle, last = counts
    for group, count in last.tensor_counts.items():
        if first.tensor_counts and first.tensor_counts[group] < middle.tensor_counts[group] < count:
            scale = Scale()
            for key in {*first.tensor_bytes, *last.tensor_bytes}:
                if key[0] == group and (added := last.tensor_bytes[key] - first.tensor_bytes[key]):
                    scale.bytes[group] += added
                    if added > 0:
                        scale.note(group, 0, 0, key[1])
            scale.counts[group] = count - first.tensor_counts[group]
            yield from _heaviest(scale, 1, None) if scale.bytes[group] > 0 else ()


def _named(found: _Found, lengths: dict[int, int]) -> Holder:
    holder, namer = found.holder, Namer()
    if name := namer.name(found.value):
        holder.name, holder.location = name.text, names.line_that_fills(name)
    most = found.value.maxlen if type(found.value) is deque else namer.most_items
    if most is not None and (added := lengths.get(id(found.value))):
        holder.room_bytes = holder.bytes * (most - len(found.value)) // added
    return holder


def _holders(heap: Heap, counts: list[_Count]) -> list[Holder]:
    named = [
        *_in_containers(heap, counts),
        *_in_variables(counts),
        *_in_chained_graphs(heap, counts),
    ]
    unnamed, holders = list(_in_any_tensors(counts)), []
    first, last = counts[0].lengths, counts[-1].lengths
    added = {
        key: last[key] - first[key] for _, v in named if (key := id(v)) in first and key in last
    }
    heap.release()  # Its lists would show as the holders' referrers.
    for on_device in (False, True):
        own, others = (
            [f for f in each if f.holder.on_device == on_device] for each in (named, unnamed)
        )
        total = sum(found.holder.bytes for found in own)
        other = max(others, key=lambda found: found.holder.bytes, default=None)
        if other and other.holder.bytes > 2 * total:
            holders.append(other.holder)
        elif own:
            best = max(own, key=lambda found: found.holder.bytes)
            holders.append(holder := _named(best, added))
            holder.bytes = sum(f.holder.bytes for f in own if f.holder.kind == holder.kind)
    return holders


class _Level(NamedTuple):
    """The process's memory at one moment."""

    time: float
    resident: int
    private: int
    device: int

    @staticmethod
    def now(in_loader: bool) -> "_Level":
        stats = accelerator.allocator_stats()
        private = private_bytes(os.getpid()) if in_loader else 0
        return _Level(
            time.monotonic(), resident_bytes() or 0, private, stats.allocated if stats else 0
        )


class Look:
    """One census. `advance` is called at the same point of each step, until it gives the result."""

    def __init__(self, serial: int, seconds: float, in_loader: bool) -> None:
        self._result = Census(serial, in_loader=in_loader)
        self._seconds = seconds
        self._counts: list[_Count] = []
        self._step = self._due_step = 0
        self._level = _Level(0.0, 0, 0, 0)
        self._copied = 0

    def advance(self) -> Census | None:
        self._step += 1
        if self._step < self._due_step or time.monotonic() < self._level.time + self._seconds / 2:
            return None
        result, before = self._result, self._level
        level = _Level.now(result.in_loader)
        if (
            self._counts
        ):  # Counting itself takes time and memory, so only what lies between adds up.
            result.seconds += level.time - before.time
            result.host_bytes += level.resident - before.resident
            result.device_bytes += level.device - before.device
            self._copied += level.private - before.private - (level.resident - before.resident)
        native = getattr(sys.modules.get("torch"), "_C", None)
        with native.DisableTorchFunction() if native else nullcontext():
            heap = Heap()
            self._counts.append(_count(heap, self._step))
            if is_done := len(self._counts) == 3:
                result.steps = self._step - self._counts[0].step
                result.holders = _holders(heap, self._counts)
            heap.release()
        self._level, self._due_step = _Level.now(result.in_loader), self._step + 2
        result.paused_s += self._level.time - level.time
        if is_done and self._copied > max(result.host_bytes, 2**20):
            result.holders = [Holder("copied_pages", self._copied, 0, name=_largest_in_dataset())]
        return result if is_done else None


def _largest_in_dataset() -> str:
    """The longest list or dictionary of this loader worker's dataset, or of one that it wraps."""
    dataset, found = sys.modules["torch"].utils.data.get_worker_info().dataset, [(0, "")]
    for _ in range(_MAX_WRAPPERS):
        attributes = names.attributes(dataset)
        found += [
            (len(value), f"{type(dataset).__name__}.{word}")
            for word, value in attributes.items()
            if type(value) in (list, dict, tuple) and len(value) >= _LONG and word != "indices"
        ]
        dataset = attributes.get("dataset")
    return max(found)[1]

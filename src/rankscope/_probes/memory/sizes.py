"""How much memory some objects keep alive. None of the job's own code is run to find out."""

import gc
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from types import CodeType, MethodDescriptorType, ModuleType
from typing import Any, NamedTuple

from rankscope._instruments import accelerator
from rankscope._instruments.readback import local_value

# About what a node of an autograd graph takes, without the tensors that it has saved.
_NODE_BYTES = 600
_MAX_CHILDREN = 48
_SHARED = (type, ModuleType, CodeType)


class Group(NamedTuple):
    """Things of one sort."""

    kind: str
    type: str = ""
    dimensions: int = -1
    on_device: bool = False


def is_tensor(kind: type) -> bool:
    return issubclass(kind, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_array(kind: type) -> bool:
    return issubclass(kind, getattr(sys.modules.get("numpy"), "ndarray", ()))


def shape_of(tensor: Any) -> tuple[int, ...]:
    return () if getattr(tensor, "is_nested", False) else tuple(map(int, tensor.shape))


def group_of(tensor: Any, kind: str = "tensors") -> Group:
    dtype = str(tensor.dtype).removeprefix("torch.")
    return Group(kind, dtype, len(shape_of(tensor)), accelerator.holds(tensor))


def storage_of(tensor: Any) -> tuple[int, int]:
    """Its storage's address and size. A small view keeps the whole of that alive."""
    with suppress(RuntimeError, AttributeError):  # Sparse tensors have none.
        storage = local_value(tensor).untyped_storage()
        if storage.device.type != "meta":
            return storage._cdata, int(storage.nbytes())
    return 0, 0


def graph_of(tensor: Any) -> Any:
    with suppress(RuntimeError):  # It is a view whose base has been changed in place.
        return tensor.grad_fn
    return None


def own_bytes(value: Any) -> int:
    """A `__sizeof__` that is written in Python, as in pandas, may take long."""
    measure = getattr(type(value), "__sizeof__", None)
    return int(measure(value) if type(measure) is MethodDescriptorType else 64)


@lru_cache(maxsize=1024)
def _saved_names(node_class: type) -> list[str]:
    return [name for name in dir(node_class) if name.startswith("_raw_saved_")]


def _saved_tensors(node: Any) -> Iterator[Any]:
    """As they are stored. Unpacking one would run the job's hooks, and recompute a checkpoint."""
    for name in _saved_names(node.__class__):
        with suppress(RuntimeError):  # A backward pass has freed them.
            saved = getattr(node, name)
            for each in saved if isinstance(saved, tuple) else (saved,):
                if is_tensor(type(data := getattr(each, "data", None))):
                    yield data


class Scale:
    """Adds up bytes by `Group`, and counts nothing twice. It gives up when its budget is spent."""

    def __init__(self) -> None:
        self.bytes: Counter[Group] = Counter()
        self.counts: Counter[Group] = Counter()
        self.shapes: dict[Group, list[int | None]] = {}
        self.budget = 0
        self._seen: dict[int, object] = {}
        self._storages: set[int] = set()

    def restart(self, budget: int) -> None:
        """What has been weighed stays known, and so weighs nothing from now on."""
        self.bytes, self.counts, self.shapes, self.budget = Counter(), Counter(), {}, budget

    def _is_new(self, value: object) -> bool:
        if id(value) in self._seen:
            return False
        self._seen[id(value)] = value  # Its id must not be used again.
        self.budget -= 1
        return True

    def _storage_bytes(self, tensor: Any) -> int:
        address, size = storage_of(tensor)
        is_new = address not in self._storages
        self._storages.add(address)
        return size * is_new

    def note(self, group: Group, size: float, count: float, shape: Iterable[int]) -> None:
        self.bytes[group] += int(size)
        self.counts[group] += int(count)
        known = self.shapes.setdefault(group, list(shape))
        known[:] = [
            size if size == other else None for size, other in zip(known, shape, strict=False)
        ]

    def weigh(self, root: object) -> None:
        """Weigh an object and what it refers to. Of a long container, a sample stands for all."""
        plain, waiting = Group("objects", type(root).__name__), [(root, 1.0)]
        while waiting and self.budget > 0:
            value, weight = waiting.pop()
            kind = type(value)
            if issubclass(kind, _SHARED) or not self._is_new(value):
                continue
            if is_tensor(kind):
                self._weigh_tensor(value, weight)
            elif is_array(kind):
                self._weigh_array(value, weight)
            elif not (kind is dict and "__builtins__" in value):  # type: ignore[operator]
                self.bytes[plain] += int(own_bytes(value) * weight)
                children: Any = value if kind in (list, tuple) else gc.get_referents(value)
                # An odd stride takes both the keys and the values of a dictionary.
                some = children[:: len(children) // _MAX_CHILDREN | 1]
                waiting += [(child, weight * len(children) / len(some)) for child in some]
        self.counts[plain] += 1

    def _weigh_tensor(self, tensor: Any, weight: float) -> None:
        node, size = graph_of(tensor), self._storage_bytes(tensor)
        group = group_of(tensor, "graphs" if node is not None else "tensors")
        self.note(group, size * weight, weight, shape_of(tensor))
        if node is not None:
            self.weigh_graph(tensor, weight=weight)

    def _weigh_array(self, array: Any, weight: float) -> None:
        owner = array
        while is_array(type(owner)) and owner.base is not None:
            owner = owner.base
        size = 0
        if is_tensor(type(owner)):
            size = self._storage_bytes(owner)
        elif owner is array or self._is_new(owner):
            size = owner.nbytes if is_array(type(owner)) else own_bytes(owner)
        self.note(Group("arrays", str(array.dtype), array.ndim), size * weight, weight, array.shape)

    def weigh_graph(self, tensor: Any, oldest: int = 0, weight: float = 1.0) -> list[Any]:
        """Weigh its graph's nodes from the sequence number `oldest` on. Return the older ones."""
        return self.weigh_nodes([graph_of(tensor)], group_of(tensor, "graphs"), oldest, weight)

    def weigh_nodes(self, nodes: list[Any], group: Group, oldest: int, weight: float) -> list[Any]:
        older, on_host = [], group._replace(on_device=False)
        while nodes and self.budget > 0:
            if (node := nodes.pop()) is None or id(node) in self._seen:
                continue
            if node._sequence_nr() < oldest:
                older.append(node)
            elif self._is_new(node):
                self.bytes[on_host] += int(_NODE_BYTES * weight)
                for saved in _saved_tensors(node):
                    place = group if accelerator.holds(saved) else on_host
                    self.bytes[place] += int(self._storage_bytes(saved) * weight)
                nodes += [following for following, _ in node.next_functions]
        return older

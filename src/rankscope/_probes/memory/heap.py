"""Listing this process's containers and tensors.

There are some hundred thousand objects, so they are gone through only once, by built-ins.
"""

import gc
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, compress, repeat, starmap
from operator import ge
from typing import Any

from rankscope._base.interpreter import stacks
from rankscope._probes.memory import names, sizes

CONTAINERS = (list, dict, set, deque)
_SHORTEST = 3
# Objects of a library's class are looked into only if the class has no more than this many.
_FEW, _LONG = 16, 2_000


def _by_type(fetch: Callable[[], Any]) -> dict[int, list[Any]]:
    """Fetch objects, and group all but tuples by their type's id, with no other thread running.

    A thread that is building a tuple fails if anything else refers to that tuple.
    """
    every: list[Any] = []
    groups: dict[int, list[Any]] = defaultdict(list)
    tuples = groups[id(tuple)]
    work: Iterator[Any] = chain(
        map(every.extend, starmap(fetch, [()])),
        map(list.append, map(groups.__getitem__, map(id, map(type, every))), every),
        map(list.clear, [every, tuples]),
    )
    deque(work, maxlen=0)
    return groups


def length_of(kind: type) -> Callable[[Any], int] | None:
    """The `len` of a container's built-in class, which runs none of a subclass's code."""
    if not issubclass(kind, CONTAINERS):
        return None
    return next(base.__len__ for base in CONTAINERS if issubclass(kind, base))


def _dictionaries_in(parents: list[Any]) -> list[dict[Any, Any]]:
    return _by_type(partial(gc.get_referents, *parents))[id(dict)]


class Heap:
    """It keeps all that it lists alive, until `release`."""

    def __init__(self) -> None:
        self.lengths: dict[int, int] = {}
        """Of the containers that have a few items or more, by id."""
        self.containers: list[Any] = []
        self.tensors: list[Any] = []
        groups = _by_type(gc.get_objects)
        try:
            self._sort(list(filter(None, groups.values())))
        finally:
            groups.clear()  # It holds itself, and so would keep the rest alive.

    def _sort(self, groups: list[list[Any]]) -> None:
        parents: list[Any] = []
        for group in groups:
            kind = type(group[0])
            if length := length_of(kind):
                self._add(group, length)
            elif sizes.is_tensor(kind):
                self.tensors += group
            elif kind.__name__ == "_lru_cache_wrapper" or stacks.is_users(names.file_of(kind)):
                parents += group[:_LONG]
            elif len(group) <= _FEW and not issubclass(kind, type):
                parents += group
        # The collector does not list a dictionary that holds only arrays, text and numbers.
        held = _dictionaries_in(parents)
        for _, value in names.variables():  # After `gc.freeze`, it does not list these either.
            held += [value] if type(value) is dict else []
            if length := length_of(type(value)):
                self._add([value], length)
        held += _dictionaries_in([each for each in held if len(each) < _LONG])
        self._add([each for each in held if not gc.is_tracked(each)], len)

    def _add(self, found: list[Any], length: Callable[[Any], int]) -> None:
        long = list(compress(found, map(ge, map(length, found), repeat(_SHORTEST))))
        self.containers += long
        self.lengths.update(zip(map(id, long), map(length, long), strict=True))

    def release(self) -> None:
        self.containers.clear()
        self.tensors.clear()

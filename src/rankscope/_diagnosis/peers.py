"""Sorting ranks that should agree into those that do, and finding the odd ones."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

from rankscope._base.text import rank_list, rank_ranges

Member = TypeVar("Member", bound=tuple[Any, ...])
"""A tuple that begins with a `Rank`."""
_MAX_RANGES = 64


def split_by(members: Iterable[Member], value: Callable[[Member], Hashable]) -> list[list[Member]]:
    """One list for each value, the longest first."""
    found: dict[Hashable, list[Member]] = {}
    for each in members:
        found.setdefault(value(each), []).append(each)
    return sorted(found.values(), key=len, reverse=True)


def odd_ones(subsets: Sequence[list[Member]]) -> list[Member]:
    """Those outside the majority. Without a majority, none is odd."""
    rest = [each for subset in subsets[1:] for each in subset]
    return rest if len(subsets[0]) > len(rest) else []


def ranks_of(members: Iterable[Member]) -> list[int]:
    return sorted(each[0].rank for each in members)


def row_of(members: Iterable[Member]) -> tuple[str, list[tuple[int, int]]]:
    """The fields of a `RankRow`."""
    ranks = ranks_of(members)
    return rank_list(ranks), rank_ranges(ranks)[:_MAX_RANGES]

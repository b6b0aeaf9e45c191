"""`logs --merge`: folding the same line from many ranks into one."""

import re
from bisect import bisect_left
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from rankscope._report.logs.entries import LogEntry
from rankscope._report.logs.ordering import MAX_HELD, MAX_HELD_CHARACTERS

_WITHIN_S = 10.0
_RANK = re.compile(r"(?i)(?<![a-z])(rank[ =:_]{0,2})([0-9]+)\b")


class _LineKey(NamedTuple):
    attempt: int | None
    severity: int
    text: str


@dataclass
class Fold:
    first: LogEntry
    ranks: set[int]
    text: str
    """If the lines differ only in each rank's own number, that is replaced by `*`."""


class Folding:
    """A rank's own repeats are not folded: the n-th copy from each rank goes into the n-th fold."""

    def __init__(self) -> None:
        self._held: deque[tuple[set[_LineKey], Fold]] = deque()
        self._alike: dict[_LineKey, deque[Fold]] = {}
        self._size = self._characters = 0

    def add(self, entry: LogEntry) -> Iterator[Fold]:
        yield from self.release(entry.time - _WITHIN_S)
        rank, own = entry.rank, str(entry.rank)
        starred = _RANK.sub(lambda m: f"{m[1]}*" if m[2] == own else m[0], entry.text)
        # The plain text is tried too, so that "waiting for rank 3" also folds for rank 3 itself.
        keys = [_LineKey(entry.attempt, entry.severity, text) for text in (entry.text, starred)]
        self._size += 1
        if rank is None:
            keys = []
        elif any(self._join(key, rank) for key in keys):
            return
        fold = Fold(entry, set() if rank is None else {rank}, entry.text)
        for key in set(keys):
            self._alike.setdefault(key, deque()).append(fold)
        self._held.append((set(keys), fold))
        self._characters += len(entry.text)

    def _join(self, key: _LineKey, rank: int) -> bool:
        alike = self._alike.get(key, ())
        place = bisect_left(alike, True, key=lambda fold: rank not in fold.ranks)
        if place == len(alike) or (len(alike[place].ranks) > 1 and alike[place].text != key.text):
            return False
        alike[place].ranks.add(rank)
        alike[place].text = key.text
        return True

    def release(self, until: float) -> Iterator[Fold]:
        held = self._held
        while held and (
            held[0][1].first.time <= until
            or len(held) > MAX_HELD
            or self._size > 10 * MAX_HELD
            or self._characters > MAX_HELD_CHARACTERS
        ):
            keys, fold = held.popleft()
            self._size -= max(len(fold.ranks), 1)
            self._characters -= len(fold.first.text)
            for key in keys:
                self._alike[key].popleft()
                if not self._alike[key]:
                    del self._alike[key]
            yield fold

"""Where the agents of one attempt leave notes for each other."""

import json
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from queue import SimpleQueue
from typing import Any

from rankscope._base.threads import start_thread

_PATIENCE_S = 5.0

_Errand = Callable[[Any], Any]


class Board:
    """Uses a connection of its own to the rendezvous store, so it never delays the launcher's.

    The calls run on a thread of their own too. If the store's host drops off the network, they
    block for as long as TCP keeps trying, whatever the store's timeout is.

    With no store, or one that has failed or does not answer, it holds this node's notes alone.
    """

    def __init__(self, store: Any, attempt: int) -> None:
        self._source = store
        self._prefix = f"rankscope/board/{attempt}/"
        self._own: dict[str, Any] = {}
        self._present: set[str] = set()
        self._errands: SimpleQueue[tuple[_Errand, Future[Any]] | None] = SimpleQueue()
        self._last: Future[Any] | None = None

    @property
    def shared(self) -> bool:
        return self._source is not None and (self._last is None or self._last.done())

    def post(self, key: str, note: Any) -> None:
        self._own[key] = note
        self._ask(lambda store: store.set(self._prefix + key, json.dumps(note)))

    def read(self, keys: Sequence[str]) -> dict[str, Any]:
        """The notes that exist."""
        notes: dict[str, Any] | None = self._ask(lambda store: self._fetch(store, keys))
        if notes is None:
            return {key: self._own[key] for key in keys if key in self._own}
        return notes

    def close(self) -> None:
        self._source = None
        self._errands.put(None)

    def _fetch(self, store: Any, keys: Sequence[str]) -> dict[str, Any]:
        unseen = (key for key in keys if key not in self._present)
        self._present.update([key for key in unseen if store.check([self._prefix + key])])
        present = [key for key in keys if key in self._present]
        notes = store.multi_get([self._prefix + key for key in present]) if present else []
        return dict(zip(present, map(json.loads, notes), strict=True))

    def _ask(self, errand: _Errand) -> Any:
        """The errand's result, or None if there is none in time."""
        if not self.shared:
            return None
        if self._last is None:
            start_thread("board", self._run_errands)
        result = self._last = Future()
        self._errands.put((errand, result))
        return result.result() if wait([result], _PATIENCE_S).done else None

    def _run_errands(self) -> None:
        store = None
        while task := self._errands.get():
            errand, result = task
            try:
                if store is None:
                    store = self._source.clone()
                result.set_result(errand(store))
            except Exception:
                self.close()
                result.set_result(None)

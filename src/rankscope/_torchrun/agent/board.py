"""Where the agents of one attempt leave notes for each other."""

import json
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from rankscope._core.faults import reraise_signal

_TIMEOUT = timedelta(seconds=5)


class Board:
    """Uses a connection of its own to the rendezvous store, so it never delays the launcher's.

    With no store, or once the store has failed, it holds this node's notes alone.
    """

    def __init__(self, store: Any, attempt: int) -> None:
        self._source = store
        self._store: Any = None
        self._prefix = f"rankscope/board/{attempt}/"
        self._own: dict[str, Any] = {}
        self._present: set[str] = set()

    @property
    def shared(self) -> bool:
        return self._source is not None

    def _connection(self) -> Any:
        if self._store is None:
            self._store = self._source.clone()
            self._store.set_timeout(_TIMEOUT)
        return self._store

    def post(self, key: str, note: Any) -> None:
        self._own[key] = note
        if self.shared:
            try:
                self._connection().set(self._prefix + key, json.dumps(note))
            except Exception as error:
                reraise_signal(error)
                self.close()

    def read(self, keys: Sequence[str]) -> dict[str, Any]:
        """The notes that exist."""
        if self.shared:
            try:
                store = self._connection()
                unseen = (key for key in keys if key not in self._present)
                self._present.update([key for key in unseen if store.check([self._prefix + key])])
                present = [key for key in keys if key in self._present]
                notes = store.multi_get([self._prefix + key for key in present]) if present else []
                return dict(zip(present, map(json.loads, notes), strict=True))
            except Exception as error:
                reraise_signal(error)
                self.close()
        return {key: self._own[key] for key in keys if key in self._own}

    def close(self) -> None:
        self._source = self._store = None

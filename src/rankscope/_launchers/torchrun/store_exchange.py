"""The rendezvous store, as the place where supervisors exchange their statuses."""

import json
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from queue import SimpleQueue
from typing import Any

from rankscope._base.errors import describe, warn_once
from rankscope._base.threads import start_thread

_PATIENCE_S = 5.0
_RECONNECT_AFTER_S = 15.0

_Call = Callable[[Any], Any]


def _connect_again(store: Any) -> Any:
    if hasattr(store, "clone"):
        return store.clone()
    # Before torch 2.8. Our keys need no prefix of torch's, as they hold the job's id.
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return type(store)(store.host, store.port, is_master=False, wait_for_workers=False)


def can_share(store: Any) -> bool:
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return type(store).__name__ == "TCPStore" or (
        type(store).__name__ == "FileStore" and hasattr(store, "clone")
    )


class StoreExchange:
    """Uses a connection of its own, so it never delays the launcher's.

    The calls run on a thread of their own too. If the store's host drops off the network, they
    block for as long as TCP keeps trying, whatever the store's timeout is.
    """

    def __init__(self, store: Any, job_id: str, attempt: int) -> None:
        self._source = store
        self._prefix = f"rankscope/{job_id}/{attempt}/"
        self._present: set[str] = set()
        self._calls: SimpleQueue[tuple[_Call, Future[Any]] | None] = SimpleQueue()
        self._last: Future[Any] | None = None
        self._failed_at: float | None = None

    @property
    def connected(self) -> bool:
        return self._failed_at is None and (self._last is None or self._last.done())

    def post(self, key: str, message: Any) -> None:
        self._ask(lambda store: store.set(self._prefix + key, json.dumps(message)))

    def read(self, keys: Sequence[str]) -> dict[str, Any]:
        return self._ask(lambda store: self._fetch(store, keys)) or {}

    def close(self) -> None:
        self._calls.put(None)

    def _fetch(self, store: Any, keys: Sequence[str]) -> dict[str, Any]:
        unseen = (key for key in keys if key not in self._present)
        self._present.update([key for key in unseen if store.check([self._prefix + key])])
        present = [key for key in keys if key in self._present]
        messages = store.multi_get([self._prefix + key for key in present]) if present else []
        return dict(zip(present, map(json.loads, messages), strict=True))

    def _ask(self, call: _Call) -> Any:
        """The call's result, or None if there is none in time."""
        if self._last is None:
            start_thread("exchange", self._run)
        elif not self._last.done():
            return None
        if self._failed_at is not None and time.monotonic() - self._failed_at < _RECONNECT_AFTER_S:
            return None
        result = self._last = Future()
        self._calls.put((call, result))
        return result.result() if wait([result], _PATIENCE_S).done else None

    def _run(self) -> None:
        store = None
        while task := self._calls.get():
            call, result = task
            try:
                store = _connect_again(self._source) if store is None else store
                value, self._failed_at = call(store), None
            except Exception as error:
                is_network = isinstance(error, RuntimeError)
                if store is None and not is_network:
                    warn_once(f"cannot hear the other nodes ({describe(error)})", key="exchange")
                store, value, self._failed_at = None, None, time.monotonic()
            result.set_result(value)

"""How the supervisors of one attempt hear of each other."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from queue import SimpleQueue
from typing import Any, Protocol

from rankscope._base.errors import describe, warn_once
from rankscope._base.system.threads import Condition, start_thread

_PATIENCE_S, _RECONNECT_AFTER_S = 5.0, 15.0


class Exchange(Protocol):
    """A place to leave text under a key. No call waits for more than a few seconds, or raises."""

    @property
    def connected(self) -> bool: ...

    def post(self, key: str, text: str) -> None: ...

    def read(self, keys: Sequence[str]) -> dict[str, str]:
        """The texts of those keys that exist."""

    def close(self) -> None: ...


class NoExchange:
    """For a job of one node, or one whose nodes cannot reach each other."""

    connected = False

    def post(self, key: str, text: str) -> None:
        pass

    def read(self, keys: Sequence[str]) -> dict[str, str]:
        return {}

    def close(self) -> None:
        pass


class Store(Protocol):
    """A key-value store that all nodes can reach. Its calls may block, or raise."""

    def set(self, key: str, text: str) -> None: ...

    def get(self, keys: Sequence[str]) -> dict[str, str]: ...


class StoreExchange:
    """An exchange through a store, whose calls run on a thread of their own.

    If the store's host drops off the network, they block for as long as TCP or NFS keeps trying.
    """

    def __init__(
        self, connect: Callable[[], Store], prefix: str, is_ready: Condition = lambda: True
    ) -> None:
        self._connect, self._prefix, self._is_ready = connect, prefix, is_ready
        self._calls: SimpleQueue[tuple[Callable[[Store], Any], Future[Any]] | None] = SimpleQueue()
        self._last: Future[Any] | None = None
        self._failed_at: float | None = None

    @property
    def connected(self) -> bool:
        is_free = self._last is None or self._last.done()
        return self._failed_at is None and is_free and self._is_ready()

    def post(self, key: str, text: str) -> None:
        self._ask(lambda store: store.set(self._prefix + key, text))

    def read(self, keys: Sequence[str]) -> dict[str, str]:
        def fetch(store: Store) -> dict[str, str]:
            found = store.get([self._prefix + key for key in keys])
            return {key.removeprefix(self._prefix): text for key, text in found.items()}

        return self._ask(fetch) or {}

    def close(self) -> None:
        self._calls.put(None)

    def _ask(self, call: Callable[[Store], Any]) -> Any:
        """The call's result, or None if there is none in time."""
        if not self._is_ready():
            return None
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
                store = self._connect() if store is None else store
                value, self._failed_at = call(store), None
            except Exception as error:
                is_network = isinstance(error, RuntimeError | OSError)
                if store is None and not is_network:
                    warn_once(f"cannot hear the other nodes ({describe(error)})", key="exchange")
                store, value, self._failed_at = None, None, time.monotonic()
            result.set_result(value)

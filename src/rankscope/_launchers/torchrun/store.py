"""The rendezvous store, as the place where supervisors exchange their statuses."""

from collections.abc import Sequence
from typing import Any


def _connect_again(store: Any) -> Any:
    if hasattr(store, "clone"):
        return store.clone()
    # Before torch 2.8 there is no `clone`. Losing torch's prefix is safe: our keys hold the job id.
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return type(store)(store.host, store.port, is_master=False, wait_for_workers=False)


def can_share(store: Any) -> bool:
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return type(store).__name__ == "TCPStore" or (
        type(store).__name__ == "FileStore" and hasattr(store, "clone")
    )


class TorchStore:
    """A `Store` on torch's store. It has its own connection, so it never delays the agent."""

    def __init__(self, store: Any) -> None:
        self._store = _connect_again(store)
        self._present: set[str] = set()

    def set(self, key: str, text: str) -> None:
        self._store.set(key, text)

    def get(self, keys: Sequence[str]) -> dict[str, str]:
        unseen = (key for key in keys if key not in self._present)
        self._present.update([key for key in unseen if self._store.check([key])])
        present = [key for key in keys if key in self._present]
        texts = self._store.multi_get(present) if present else []
        return {key: text.decode() for key, text in zip(present, texts, strict=True)}

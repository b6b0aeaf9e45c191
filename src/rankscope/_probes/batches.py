"""Looking into a batch, whatever its structure."""

import sys
from collections import UserDict
from collections.abc import Iterator
from itertools import islice
from typing import Any

_MAX_DEPTH, _MAX_ITEMS = 4, 64


def _children(value: Any) -> Any:
    """The (key, item) pairs of a container. A class's own `__iter__` or `items` is never run."""
    if isinstance(value, UserDict):  # As a Hugging Face tokenizer returns.
        value = value.data
    if isinstance(value, dict):
        return dict.items(value)
    if isinstance(value, list):
        return enumerate(list.__iter__(value))
    if isinstance(value, tuple):
        return enumerate(tuple.__iter__(value))
    return () if callable(value) else getattr(value, "__dict__", {}).items()


def leaves(batch: Any, name: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """The first tensors, arrays, strings and numbers in a batch, each with its key or index."""
    array = getattr(sys.modules.get("numpy"), "ndarray", str)
    if isinstance(batch, (sys.modules["torch"].Tensor, array, str, bytes, int, float)):
        yield name, batch
    elif depth < _MAX_DEPTH:
        for key, item in islice(_children(batch), _MAX_ITEMS):
            yield from leaves(item, str(key), depth + 1)


def tensors(batch: Any) -> list[tuple[str, Any]]:
    tensor = sys.modules["torch"].Tensor
    found = (leaf for leaf in leaves(batch) if isinstance(leaf[1], tensor))
    return list(islice(found, _MAX_ITEMS))

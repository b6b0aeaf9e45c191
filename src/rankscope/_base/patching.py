"""Hooking names that a later torch may lack. A missing one costs its feature, and one warning."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from rankscope._base.errors import warn_once


def find(owner: object, name: str, feature: str) -> Any:
    found = getattr(owner, name, None)
    if found is None:
        version = getattr(sys.modules.get("torch"), "__version__", "")
        where = getattr(owner, "__name__", type(owner).__name__)
        warn_once(f"torch {version} has no {where}.{name}, so there will be no {feature}")
    return found


def wrap(owner: object, name: str, feature: str, around: Callable[..., Any]) -> bool:
    """Route calls of `owner.name` through `around`, which is also given the original."""
    original = find(owner, name, feature)
    if original is None:
        return False

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    setattr(owner, name, wrapper)
    return True

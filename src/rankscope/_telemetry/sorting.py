"""Sorting durations, which is the larger part of what aggregating them costs."""

import struct
import sys
from array import array
from collections.abc import Sequence

_WORTH_PACKING = 256


def ascending(floats: Sequence[float]) -> Sequence[float]:
    """NumPy's sort is used only if the job has loaded it, as torch does."""
    view = getattr(sys.modules.get("numpy"), "frombuffer", None)
    if view is None or len(floats) < _WORTH_PACKING:
        return sorted(floats)
    packed = array("d", struct.pack(f"{len(floats)}d", *floats))  # Faster than `array` alone.
    view(packed).sort()
    return packed

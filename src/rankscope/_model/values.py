"""How the journal stores a gauge's single values, each with its step and time."""

import struct
from collections.abc import Sequence
from typing import NamedTuple

COLUMNS = "rankscope.values"
"""The attribute of a data point that holds `Columns`, packed."""
NO_STEP = -(2**63)
STEP_PARTS = ("data_s", "forward_s", "backward_s", "optimizer_s", "other_s", "waiting_s")
"""The `parts` of a step's duration."""
_HEADER = struct.Struct("<IIB")


class Columns(NamedTuple):
    """Consecutive values of one series."""

    values: Sequence[float]
    times: Sequence[float]
    steps: Sequence[int]
    """A step that the user gave, as it is. Otherwise `~count` by the process, or `NO_STEP`."""
    omitted: int = 0
    """How many more values there were. If any, these are only the extremes."""
    parts: Sequence[Sequence[float]] = ()
    """Further columns, which are stored with 7 digits."""

    def pack(self) -> bytes:
        count = len(self.values)
        return b"".join(
            [
                _HEADER.pack(count, self.omitted, len(self.parts)),
                *(struct.pack(f"<{count}{k}", *c) for k, c in zip("ddq", self[:3], strict=True)),
                *(struct.pack(f"<{count}f", *part) for part in self.parts),
            ]
        )

    @staticmethod
    def unpack(data: bytes) -> "Columns | None":
        """None if the data's length does not fit its header."""
        if len(data) < _HEADER.size:
            return None
        count, omitted, parts = _HEADER.unpack_from(data)
        if len(data) != _HEADER.size + count * (24 + 4 * parts):
            return None
        offset, columns = _HEADER.size, []
        for kind in "ddq" + "f" * parts:
            columns.append(struct.unpack_from(f"<{count}{kind}", data, offset))
            offset += count * struct.calcsize(kind)
        return Columns(columns[0], columns[1], columns[2], omitted, columns[3:])

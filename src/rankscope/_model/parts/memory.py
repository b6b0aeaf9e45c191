"""The host memory of a rank and its child processes, in bytes. The supervisor measures it."""

from typing import NamedTuple

from rankscope._model.finding import Details, Subject
from rankscope._model.parts import Part


class MemorySample(NamedTuple):
    time: float
    used: int


class Memory(Part):
    """Present while the rank's memory grows, and once the rank has ended."""

    name = "memory"

    total: int = 0
    children: int = 0
    """The part of it that is in child processes, such as loader workers."""
    peak: int = 0
    """Over the rank's last seconds. Set only at its end."""
    windows: list[list[MemorySample]] = []
    """The latest samples at each sampling interval, where they show growth."""
    limit: int = 0
    free: int = 0
    shared: bool = False
    """The limit is the host's or the container's, so other ranks use it up too."""


class MemoryGrowth(Details):
    bytes: int
    bytes_per_s: float
    limit_bytes: int

    def subject(self) -> Subject:
        return Subject("memory")

"""A rank's memory on the host and on its device, in bytes, and what fills it."""

from collections import deque
from typing import Literal, NamedTuple

from rankscope._model.codec import Struct
from rankscope._model.finding import Details, Failure, Subject
from rankscope._model.parts import Part

_SAMPLES = 12
# The short intervals show fast growth, and the long ones a leak that takes hours.
_INTERVALS_S = (0.0, 2.8, 12.0, 60.0, 300.0, 1500.0)
_WORTH_SAYING = 32 * 2**20


class MemorySample(NamedTuple):
    time: float
    used: int
    children: int = 0
    """The part of it that is in child processes."""


Windows = list[list[MemorySample]]
"""The latest samples at each of several intervals, the shortest interval first."""


class MemoryTrend:
    """Makes `Windows`. Each interval gives its lowest sample, as what a step frees is no leak."""

    def __init__(self) -> None:
        self._windows: list[deque[MemorySample]] = [deque(maxlen=_SAMPLES) for _ in _INTERVALS_S]
        self._open: dict[int, tuple[float, MemorySample]] = {}
        """For each window, when its current interval began, and the lowest sample in it."""

    def add(self, sample: MemorySample) -> None:
        for index, interval in enumerate(_INTERVALS_S):
            began, lowest = self._open.pop(index, (sample.time, sample))
            lowest = sample if sample.used < lowest.used else lowest
            if sample.time - began >= interval - 1:
                self._windows[index].append(lowest)
            else:
                self._open[index] = began, lowest

    def windows(self) -> Windows:
        """Empty unless the memory has grown."""
        found = [list(window) for window in self._windows if window]
        for window in found:
            if max(each.used for each in window) - window[0].used > _WORTH_SAYING:
                return found
        return []


class Memory(Part):
    """On the host, with the rank's child processes. The supervisor measures it.

    Present while the rank's memory grows, and once the rank has ended.
    """

    name = "memory"

    total: int = 0
    children: int = 0
    """The part of it that is in child processes, such as loader workers."""
    peak: int = 0
    """Over the rank's last seconds. Set only at its end."""
    windows: Windows = []
    limit: int = 0
    free: int = 0
    shared: bool = False
    """The limit is the host's or the container's, so other ranks use it up too."""
    last_step_at: float | None = None
    """The time of the first sample after the rank's last step. Set only at its end."""


class Resident(Part):
    """The rank's own resident memory at the end of a recent step."""

    name = "resident"

    bytes: int


class DeviceMemory(Part):
    """What torch's allocator held at the end of a recent step."""

    name = "device_memory"

    allocated: int
    reserved: int
    peak: int
    limit: int
    retries: int = 0
    windows: Windows = []
    """Of `allocated`."""


class Inputs(Part):
    """The shapes of the first tensor that the model was given."""

    name = "inputs"

    latest: list[int] = []
    usual: list[int] = []
    """The median one of the passes before the latest."""
    largest: list[int] = []
    """The largest of those."""
    phase: str = ""
    """Where in a step the rank's latest error was raised."""
    has_gradients: bool = True
    """Whether the latest pass kept its graph."""


class Holder(Struct):
    """Something that grew while a process was looked into."""

    kind: Literal["tensors", "graphs", "arrays", "objects", "copied_pages"]
    bytes: int
    count: int
    """How many were added. It is 0 for one value that got larger."""
    type: str = ""
    """A dtype, or the name of a class."""
    shape: list[int | None] | None = None
    """None stands for a size that varies."""
    on_device: bool = False
    name: str = ""
    """The variable or attribute that holds them, as `Model.outputs`."""
    location: str = ""
    """The line that adds to it, as `train.py:41`."""
    room_bytes: int | None = None
    """How much more it can take, if it has a maximum length."""


class Census(Part):
    """What grew over a few steps. It is taken only once the supervisor has found growth."""

    name = "census"

    serial: int
    is_awaited: bool = False
    """It has just been asked for, and has no result yet."""
    in_loader: bool = False
    steps: int = 0
    """In a loader's worker, these are batches."""
    seconds: float = 0.0
    host_bytes: int = 0
    device_bytes: int = 0
    """How much the process grew meanwhile."""
    holders: list[Holder] = []
    """On the host and on the device, the one that grew most. Its `bytes` include all like it."""
    paused_s: float = 0.0


class MemoryGrowth(Details):
    bytes: int
    bytes_per_s: float
    limit_bytes: int
    memory: Literal["host", "device"] = "host"
    grows: str = ""
    """A `Holder.kind`, or `native` for memory that no Python object accounts for."""
    in_loader: bool = False
    type: str = ""
    shape: str = ""
    holder: str = ""
    location: str = ""
    per_step_bytes: int | None = None

    def subject(self) -> Subject:
        return Subject("memory")


class OutOfMemory(Failure):
    """A failure for want of memory. What is not known is left out."""

    memory: Literal["host", "device", ""] = ""
    phase: str = ""
    batch_shape: str = ""
    usual_shape: str = ""
    peers_shape: str = ""
    held_bytes: int | None = None
    """On a device between steps, and on the host at its peak."""
    peers_held_bytes: int | None = None
    growth_bytes_per_s: float | None = None

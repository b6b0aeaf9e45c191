"""The GPU that a rank uses. The worker gives its uuid, and the supervisor adds the rest."""

from typing import NamedTuple

from rankscope._model.codec import Struct
from rankscope._model.parts import Part


class XidReport(NamedTuple):
    xid: int
    last_at: float


class Gpu(Part):
    name = "gpu"

    uuid: str
    index: int | None = None
    """As `nvidia-smi` numbers it."""
    clock_hz: float | None = None
    throttled: list[str] = []
    """Why its clock was held down for most of the last half minute."""
    xids: list[XidReport] = []
    ecc_errors: int = 0
    """Uncorrectable ones, since the worker began to use it."""
    ecc_error_at: float = 0.0
    lost: bool = False
    unresponsive: bool = False
    """The driver has stopped answering about it."""


class GpuReading(Struct):
    """One message from the process that queries NVML. A field is None if NVML gave no answer."""

    uuid: str
    xid: int | None = None
    """If this is set, the message reports that error and nothing else."""
    is_unknown: bool = False
    """The driver has no GPU with this uuid."""
    id: str | None = None
    lost: bool = False
    index: int | None = None
    busy_percent: int | None = None
    memory_used: int | None = None
    memory_total: int | None = None
    milliwatts: int | None = None
    celsius: int | None = None
    megahertz: int | None = None
    clock_events: int | None = None
    corrected_errors: int | None = None
    uncorrected_errors: int | None = None

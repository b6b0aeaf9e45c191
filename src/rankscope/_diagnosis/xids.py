"""What the numbers of the NVIDIA driver's errors mean, and the action that its catalogue gives."""

from typing import NamedTuple

from rankscope._model.finding import FaultCategory


class Xid(NamedTuple):
    category: FaultCategory
    """An Xid whose category is `unknown` is recorded, but leads to no finding."""
    meaning: str
    advice: str = ""


_DEBUG = (
    "Rerun with CUDA_LAUNCH_BLOCKING=1 to find the kernel. If only this GPU does it, suspect "
    "the GPU."
)
_RESTART = "Restart the job. The GPU needs no reset, unless this comes again."
_RESET = "Take host {host} out of the pool, and reset that GPU. If this comes again, replace it."
_REBOOT = "Take host {host} out of the pool, reboot it, and have that GPU checked."
_NVLINK = "Take host {host} out of the pool, and check its links with `nvidia-smi nvlink -e`."
_ASK_DRIVER = "Run `nvidia-smi -q` on host {host}, and do what its GPU Recovery Action says."

XIDS = {
    8: Xid("code", "a kernel that stopped", _DEBUG),
    13: Xid("code", "an exception in a kernel", _DEBUG),
    31: Xid("code", "a bad memory access", _DEBUG),
    43: Xid("code", "a kernel stopped after a fault", _DEBUG),
    45: Xid("unknown", "a clean-up after a process was ended"),
    46: Xid("hardware", "it stopped processing", _RESET),
    48: Xid("hardware", "an uncorrectable memory error", _RESET),
    54: Xid("hardware", "no auxiliary power", "Have the power cables of host {host} checked."),
    62: Xid("hardware", "its microcontroller halted", _RESET),
    63: Xid("unknown", "a row of memory marked for remapping"),
    64: Xid("hardware", "a row of memory that could not be remapped", _RESET),
    68: Xid("code", "an exception in the video decoder", _RESTART),
    74: Xid("hardware", "an NVLink error", _NVLINK),
    79: Xid("hardware", "fallen off the bus", _REBOOT),
    92: Xid("unknown", "many corrected memory errors"),
    94: Xid("hardware", "a contained memory error", _RESTART),
    95: Xid("hardware", "an uncontained memory error", _RESET),
    109: Xid("hardware", "a context switch that timed out", _RESET),
    110: Xid("hardware", "a security fault", _RESET),
    119: Xid("hardware", "its firmware timed out", _RESET),
    120: Xid("hardware", "an error in its firmware", _RESET),
    136: Xid("hardware", "a link that could not be trained", _RESET),
    140: Xid("hardware", "a memory error from which it did not recover", _RESET),
    143: Xid("hardware", "it could not be initialized", _RESET),
    **dict.fromkeys(range(144, 151), Xid("hardware", "an NVLink error", _NVLINK)),
    154: Xid("hardware", "the driver asks for a recovery action", _ASK_DRIVER),
    155: Xid("hardware", "an NVLink error", _RESET),
    156: Xid("hardware", "a part of it was retired", _RESET),
    158: Xid("hardware", "a fatal timeout", _RESET),
}
HARDWARE = [number for number, xid in XIDS.items() if xid.category == "hardware"]
_BY_GRAVITY = (_REBOOT, _RESET, _NVLINK, _ASK_DRIVER)


def advice_for(numbers: list[int], host: str, is_broken: bool) -> str:
    """The most drastic action for these Xids. `is_broken` if other evidence calls for a reset."""
    given = [XIDS[number].advice for number in numbers] + [_RESET] * is_broken
    return next((each for each in _BY_GRAVITY if each in given), given[0]).format(host=host)


def category_of(xid: int) -> FaultCategory:
    return XIDS[xid].category if xid in XIDS else "unknown"


def describe_xid(xid: int) -> str:
    return f"Xid {xid} ({XIDS[xid].meaning})" if xid in XIDS else f"Xid {xid}"

"""What the numbers of the NVIDIA driver's errors mean."""

from rankscope._diagnosis.finding import FaultCategory

# Those of no known category are recorded, and accuse nothing.
XIDS: dict[int, tuple[FaultCategory, str]] = {
    13: ("code", "an exception in a kernel"),
    31: ("code", "a bad memory access"),
    43: ("code", "a kernel stopped after a fault"),
    45: ("unknown", "a clean-up after a process was ended"),
    48: ("hardware", "an uncorrectable memory error"),
    63: ("unknown", "a row of memory marked for remapping"),
    64: ("hardware", "a row of memory that could not be remapped"),
    68: ("code", "an exception in the video decoder"),
    74: ("hardware", "an NVLink error"),
    79: ("hardware", "fallen off the bus"),
    94: ("hardware", "a contained memory error"),
    95: ("hardware", "an uncontained memory error"),
    109: ("code", "a context switch that timed out"),
    119: ("hardware", "its firmware timed out"),
    120: ("hardware", "an error in its firmware"),
}


def category_of(xid: int) -> FaultCategory:
    return XIDS[xid][0] if xid in XIDS else "unknown"


def describe_xid(xid: int) -> str:
    return f"Xid {xid} ({XIDS[xid][1]})" if xid in XIDS else f"Xid {xid}"

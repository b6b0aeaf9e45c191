"""How much memory a process has, and how much of it is its own."""

import mmap
import os
import re
from contextlib import suppress
from pathlib import Path


def resident_bytes() -> int | None:
    try:
        descriptor = os.open("/proc/self/statm", os.O_RDONLY)
    except OSError:  # The job is out of descriptors for now.
        return None
    try:
        return int(os.read(descriptor, 256).split()[1]) * mmap.PAGESIZE
    finally:
        os.close(descriptor)


def private_bytes(pid: int) -> int:
    """It includes the pages that a fork has copied, which its resident size does not show.

    The kernel walks the page tables for this, which takes some milliseconds for each gigabyte.
    """
    with suppress(OSError):
        text = Path(f"/proc/{pid}/smaps_rollup").read_bytes()
        if found := re.search(rb"Private_Dirty: *(\d+) kB", text):
            return int(found[1]) * 1024
    return 0

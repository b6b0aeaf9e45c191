"""File descriptors that rankscope keeps open inside the user's process."""

import fcntl
import os
import resource
from collections.abc import Callable


def move_aside(descriptor: int) -> int:
    """Move a descriptor to a high number, and return that number.

    If the job closes all descriptors, its next files then do not get a number that we still write
    to.
    """
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    floor = (limit if 0 < limit < 1024 else 1024) * 3 // 4
    try:
        moved = fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, floor)
    except OSError:
        return descriptor
    os.close(descriptor)
    return moved


def inode(descriptor: int) -> tuple[int, ...]:
    """Return an id that all descriptors of one file or pipe share. It is empty for a closed one."""
    try:
        return os.fstat(descriptor)[1:3]
    except OSError:
        return ()


class SharedFile:
    """A descriptor that closes with its last reference, so no thread can use a recycled number."""

    descriptor = -1

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        try:
            close(self.descriptor)
        except OSError:
            pass  # It was never opened, or the job has closed it.

"""File descriptors that we keep open inside somebody else's process."""

import fcntl
import os
import resource
from collections.abc import Callable


def move_aside(descriptor: int) -> int:
    """Renumber it far from the job's own.

    A job that closes every descriptor then cannot be given ours for a file that we would write to.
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
    """Equal for all descriptors of one file or pipe, in any process. Empty if it is closed."""
    try:
        return os.fstat(descriptor)[1:3]
    except OSError:
        return ()


class SharedFile:
    """Closed when the last reference goes, so no thread can use a recycled descriptor."""

    descriptor = -1

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        try:
            close(self.descriptor)
        except OSError:
            pass  # Never opened, or the job has closed it.

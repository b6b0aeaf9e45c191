"""A process's exit status, for a supervisor that is not its parent.

Python tells no hook the status of a `raise SystemExit(3)`. The C library does: it passes the status
to functions registered with `on_exit`. We register `fputc`, which writes it as one byte to a file
in memory that the supervisor has opened too.
"""

import ctypes
import os
from contextlib import suppress

from rankscope._base.descriptors import SharedFile, inode, move_aside

Address = tuple[int, tuple[int, ...]]
"""The file's descriptor in the process, and its inode."""


def leave_at_exit() -> Address | None:
    libc = ctypes.CDLL(None)
    if not hasattr(libc, "on_exit"):  # musl has none.
        return None
    descriptor = move_aside(os.memfd_create("exit-status"))
    ours = inode(descriptor)
    libc.fdopen.restype = ctypes.c_void_p
    if not (stream := libc.fdopen(descriptor, b"w")):
        return None
    libc.on_exit(libc.fputc, ctypes.c_void_p(stream))

    def silence_fork() -> None:
        if inode(descriptor) == ours:
            with open(os.devnull, "wb") as null:
                os.dup2(null.fileno(), descriptor, inheritable=False)

    os.register_at_fork(after_in_child=silence_fork)
    return descriptor, ours


class StatusFile(SharedFile):
    """The supervisor's end. It must be opened while the process lives."""

    def __init__(self, pid: int, address: Address) -> None:
        path = f"/proc/{pid}/fd/{address[0]}"
        with suppress(OSError):
            if os.stat(path)[1:3] == tuple(address[1]):
                self.descriptor = os.open(path, os.O_RDONLY)

    def read(self) -> int | None:
        """None if the process has not ended through the C library's `exit`."""
        with suppress(OSError, IndexError):
            return os.pread(self.descriptor, 1, 0)[0]
        return None

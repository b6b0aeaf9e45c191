"""A process's exit status, for a supervisor that is not its parent.

Python tells no hook the status of a `raise SystemExit(3)`. The C library does: it passes the status
to functions registered with `on_exit`. We register `fputc`, which writes it to memory that is
shared with the supervisor. A descriptor would not do: the job may close it, and reuse its number.
"""

import ctypes
import mmap
import os
from contextlib import suppress

from rankscope._base.system.descriptors import SharedFile, inode, move_aside
from rankscope._model.command import ExitStatusFile

# The status is written to both of the first two bytes. While they differ, it is not written yet.
_UNWRITTEN = b"\1\2" + bytes(6)


def write_at_exit() -> ExitStatusFile | None:
    libc = ctypes.CDLL(None)
    if not hasattr(libc, "on_exit"):  # musl does not have this function.
        return None
    descriptor, size = move_aside(os.memfd_create("exit-status")), len(_UNWRITTEN)
    os.write(descriptor, _UNWRITTEN)
    libc.mmap.restype = libc.fmemopen.restype = ctypes.c_void_p
    # Python's `mmap` would be unmapped at shutdown, before the C library runs its exit handlers.
    access, length = mmap.PROT_READ | mmap.PROT_WRITE, ctypes.c_size_t(size)
    memory = libc.mmap(None, length, access, mmap.MAP_SHARED, descriptor, ctypes.c_long(0))
    if ctypes.c_ssize_t(memory).value == -1:
        return None
    if not (stream := ctypes.c_void_p(libc.fmemopen(ctypes.c_void_p(memory), length, b"r+"))):
        return None
    for _ in range(2):
        libc.on_exit(libc.fputc, stream)
    # A fork inherits the handlers. Move its position past the bytes that the supervisor reads.
    os.register_at_fork(after_in_child=lambda: libc.fseek(stream, ctypes.c_long(4), os.SEEK_SET))
    return ExitStatusFile(descriptor, inode(descriptor))


class ExitStatusReader(SharedFile):
    """The supervisor's handle on the file. It must be opened while the process is alive."""

    def __init__(self, pid: int, file: ExitStatusFile) -> None:
        path = f"/proc/{pid}/fd/{file.descriptor}"
        with suppress(OSError):
            if os.stat(path)[1:3] == file.inode:
                self.descriptor = os.open(path, os.O_RDONLY)

    def read(self) -> int | None:
        """Return None if the process has not ended through the C library's `exit`."""
        with suppress(OSError):
            first, second = os.pread(self.descriptor, 2, 0)
            return first if first == second else None
        return None

"""Lines from a worker to its supervisor, through a file in memory that both have open.

A pipe holds 1 MiB at most, which a burst fills while the supervisor waits for a core. What is in a
spool also outlives a worker that crashes, as a queue in the worker would not.
"""

import fcntl
import mmap
import os
from collections.abc import Iterator
from contextlib import suppress

from rankscope._base.system.descriptors import inode, move_aside

_READ_BYTES = 2**20


class SpoolWriter:
    """Threads and forks may share it, as one write in append mode is atomic."""

    def __init__(self) -> None:
        self.descriptor = move_aside(os.memfd_create("rankscope-spool", os.MFD_ALLOW_SEALING))
        fcntl.fcntl(self.descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_SEAL)
        fcntl.fcntl(self.descriptor, fcntl.F_SETFL, os.O_APPEND)
        fcntl.flock(self.descriptor, fcntl.LOCK_SH)  # Held until the last writer has gone.
        self._inode = inode(self.descriptor)
        self._unread = 0

    def is_ours(self) -> bool:
        """The job may have closed our descriptor, and been given its number for another file."""
        return inode(self.descriptor) == self._inode

    def write(self, line: str, max_unread: int) -> bool:
        """False if it is not taken. Its first line end closes an earlier line that was cut."""
        data = f"\n{line}\n".encode()
        try:
            if not self.is_ours():
                return False
            self._unread += len(data)
            if self._unread > max_unread:  # That is, if nothing has been read since we last looked.
                self._unread = os.fstat(self.descriptor).st_blocks * 512
            return self._unread <= max_unread and os.write(self.descriptor, data) == len(data)
        except OSError:
            return False

    def close(self) -> None:
        if self.is_ours():
            os.close(self.descriptor)


class SpoolReader:
    def __init__(self, passed: int) -> None:
        try:  # Opened anew, because a descriptor that was passed shares the writers' lock.
            self._descriptor = os.open(f"/proc/self/fd/{passed}", os.O_RDWR)
        finally:
            os.close(passed)
        self._offset = self._freed = 0
        self._partial = b""

    def has_writers(self) -> bool:
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        return False

    def batches(self) -> Iterator[list[bytes]]:
        """The whole lines that have been written by now."""
        size = os.fstat(self._descriptor).st_size
        while self._offset < size and (
            data := os.pread(self._descriptor, _READ_BYTES, self._offset)
        ):
            self._offset += len(data)
            *whole, self._partial = (self._partial + data).split(b"\n")
            self._free()
            yield list(filter(None, whole))

    def _free(self) -> None:
        """Give back the memory of what has been read, which also tells the writers of it."""
        if length := self._offset // mmap.PAGESIZE * mmap.PAGESIZE - self._freed:
            with suppress(OSError), mmap.mmap(self._descriptor, length, offset=self._freed) as read:
                read.madvise(mmap.MADV_REMOVE)
                self._freed += length

    def close(self) -> None:
        os.close(self._descriptor)

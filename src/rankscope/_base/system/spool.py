"""A spool passes lines from a worker to its supervisor through a shared file in memory.

A pipe holds at most 1 MiB, which a burst can fill while the supervisor waits for a core. Unlike a
queue in the worker, a spool also survives the worker's crash.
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
        # The reader learns from this lock whether any writer is left.
        fcntl.flock(self.descriptor, fcntl.LOCK_SH)
        self._inode = inode(self.descriptor)
        self._seals = fcntl.fcntl(self.descriptor, fcntl.F_GET_SEALS)
        self._unread = 0

    def is_ours(self) -> bool:
        """Check that the job has not closed our descriptor and reused its number."""
        return inode(self.descriptor) == self._inode

    def write(self, line: str, max_unread: int) -> bool:
        """Write a line. Return False if the spool is full or closed.

        The leading newline ends any earlier line that was cut short.
        """
        data = f"\n{line}\n".encode()
        try:
            # The seals tell our file from the job's own, at a quarter of the cost of `is_ours`.
            if fcntl.fcntl(self.descriptor, fcntl.F_GET_SEALS) != self._seals:
                return False
            self._unread += len(data)
            # The count assumes that nothing was read, so measure what is really unread.
            if self._unread > max_unread:
                self._unread = os.fstat(self.descriptor).st_blocks * 512
            return self._unread <= max_unread and os.write(self.descriptor, data) == len(data)
        except OSError:
            return False

    def close(self) -> None:
        if self.is_ours():
            os.close(self.descriptor)


class SpoolReader:
    def __init__(self, passed: int) -> None:
        try:  # Open the file again, because the passed descriptor shares the writers' lock.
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
        """Yield the complete lines that have been written so far."""
        size = os.fstat(self._descriptor).st_size
        while self._offset < size and (
            data := os.pread(self._descriptor, _READ_BYTES, self._offset)
        ):
            self._offset += len(data)
            *whole, self._partial = (self._partial + data).split(b"\n")
            self._free()
            yield list(filter(None, whole))

    def _free(self) -> None:
        """Free the pages that have been read. Writers see this as room in the spool."""
        if length := self._offset // mmap.PAGESIZE * mmap.PAGESIZE - self._freed:
            with suppress(OSError), mmap.mmap(self._descriptor, length, offset=self._freed) as read:
                read.madvise(mmap.MADV_REMOVE)
                self._freed += length

    def close(self) -> None:
        os.close(self._descriptor)

"""Following one path through late creation, truncation, rotation and replacement."""

import os
import stat

from rankscope._base.system.descriptors import SharedFile

READ_BYTES = 65_536
_FINGERPRINT_BYTES = 256


class OpenFile(SharedFile):
    """A file that stays open after it is renamed or deleted, while it has unexported lines."""

    def __init__(self, path: str) -> None:
        self.descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        status = os.fstat(self.descriptor)
        if stat.S_ISDIR(status.st_mode):
            raise IsADirectoryError(f"{path} is a directory")
        self.inode = (status.st_dev, status.st_ino)
        self.seekable = stat.S_ISREG(status.st_mode)

    def read(self, offset: int, size: int) -> bytes:
        if self.seekable:
            return os.pread(self.descriptor, size, offset)
        try:
            return os.read(self.descriptor, size)
        except BlockingIOError:
            return b""


class FileFollower:
    def __init__(self, path: str) -> None:
        self.path = path
        self.file: OpenFile | None = None
        self.offset = 0
        self._last_bytes = b""
        self._unchanged: tuple[int, int, int] | None = None

    def read(self) -> bytes | None:
        """The next bytes, which end at `offset`. None if the file was truncated or replaced."""
        try:
            status = os.stat(self.path)
        except (FileNotFoundError, NotADirectoryError):
            return self._read_on() if self.file else b""
        state = (status.st_ino, status.st_size, status.st_ctime_ns)
        if state == self._unchanged:
            return b""
        if self.file is None:
            try:
                self.file = OpenFile(self.path)
            except FileNotFoundError:
                return b""
        data = self._read_on()
        if data != b"":
            return data
        if (status.st_dev, status.st_ino) != self.file.inode:
            self._switch()
            return None if self.offset == 0 else self.read()
        if self.file.seekable:
            self._unchanged = state
        return b""

    def _read_on(self) -> bytes | None:
        assert self.file
        if not self.file.seekable:
            return self.file.read(0, READ_BYTES)
        # Reading the last bytes again reveals a file that was truncated and has grown back.
        known = self._last_bytes
        data = self.file.read(self.offset - len(known), len(known) + READ_BYTES)
        if not data.startswith(known):
            self.offset, self._last_bytes = 0, b""
            return None
        data = data[len(known) :]
        if self.offset == 0 and data.startswith(b"\0" * 512):
            return self._skip_hole()
        if len(data) == READ_BYTES:
            data = data[: data.rfind(b"\n") + 1] or data
        self.offset += len(data)
        self._last_bytes = (known + data[-_FINGERPRINT_BYTES:])[-_FINGERPRINT_BYTES:]
        return data

    def _skip_hole(self) -> bytes | None:
        """Skip the zeros that a writer leaves after a truncation, if it is not in append mode."""
        assert self.file
        while (block := self.file.read(self.offset, READ_BYTES)) and not block.strip(b"\0"):
            self.offset += len(block)
        self.offset += len(block) - len(block.lstrip(b"\0"))
        return self._read_on()

    def _switch(self) -> None:
        """Move to the file that now has the name, skipping what it repeats of the old one."""
        try:
            self.file = OpenFile(self.path)
        except FileNotFoundError:
            return
        known = self._last_bytes
        if not (self.file.seekable and known):
            self.offset = 0
        elif self.file.read(self.offset - len(known), len(known)) != known:
            self.offset, self._last_bytes = 0, b""

    def size(self) -> int:
        """The furthest offset that has anything to read now, in the open file or its successor."""
        sizes = [0]
        sources: list[str | int] = [self.path, self.file.descriptor] if self.file else [self.path]
        for source in sources:
            try:
                sizes.append(os.stat(source).st_size)
            except (OSError, ValueError):
                pass
        return max(sizes)

    def unread_lines(self) -> int:
        """Estimate how many lines are left, from the next megabyte."""
        if not (self.file and self.file.seekable and (block := self.file.read(self.offset, 2**20))):
            return 0
        return max(block.count(b"\n") * (self.size() - self.offset) // len(block), 1)

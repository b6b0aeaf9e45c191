"""What a worker writes to in place of the console: a pipe, or a pty if that is a terminal."""

import fcntl
import os
import sys
import termios
import weakref
from contextlib import suppress

from rankscope._base.system.descriptors import inode

CONSOLES = {"stdout": 1, "stderr": 2}


class Pipe:
    def __init__(self, console: int | None, ends: tuple[int, int] | None = None) -> None:
        """Pass `ends` to adopt the reading and writing ends that another process has opened."""
        self.console = console
        self.shares_stderr = bool(console and sys.__stderr__ and os.path.sameopenfile(console, 2))
        self.reader = self.writer = -1
        if ends:
            self.reader, self.writer = ends
        elif console is not None and os.isatty(console):
            self.reader, self.writer = os.openpty()
            modes = termios.tcgetattr(self.writer)
            modes[1] &= ~termios.OPOST  # The real terminal translates line endings.
            termios.tcsetattr(self.writer, termios.TCSANOW, modes)
            size = fcntl.ioctl(console, termios.TIOCGWINSZ, bytes(8))
            fcntl.ioctl(self.writer, termios.TIOCSWINSZ, size)
        else:
            self.reader, self.writer = os.pipe()
        self.inode = inode(self.writer)
        # torch wants a path, and may open it in the worker's process, so it names our pid.
        self.path = f"/proc/{os.readlink('/proc/self')}/fd/{self.writer}"
        _open_pipes.add(self)

    def close_reader(self) -> None:
        descriptor, self.reader = self.reader, -1
        with suppress(OSError):
            os.close(descriptor)

    def close_writer(self) -> None:
        descriptor, self.writer = self.writer, -1
        with suppress(OSError):
            os.close(descriptor)

    def close(self) -> None:
        self.close_reader()
        self.close_writer()


def _close_pipes_in_child() -> None:
    for pipe in list(_open_pipes):
        pipe.close()


_open_pipes: "weakref.WeakSet[Pipe]" = weakref.WeakSet()
os.register_at_fork(after_in_child=_close_pipes_in_child)

"""What the kernel knows of a worker's processes, and the little that is ever done to them."""

import mmap
import os
import resource
import signal
import time
from collections.abc import Sequence
from contextlib import suppress

import psutil

from rankscope._base.system.pages import private_bytes
from rankscope._model.messages import Status

# How long a worker's thread may take to get the GIL and act on SIGTERM.
_SIGTERM_PATIENCE_S = 1.5
# Reading a fork's page tables may take this share of the time. Its `mmap` calls wait meanwhile.
# The larger share holds while forks copy this much between two readings.
_READING_SHARE, _CLOSE_READING_SHARE, _COPIED_BYTES = 0.005, 0.05, 32 * 2**20


def _read(path: str) -> bytes:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.read(descriptor, 2**16)
    finally:
        os.close(descriptor)


def _pages(pid: int) -> list[int]:
    """The address space, what is resident, and how much of that is files, in bytes."""
    return [int(pages) * mmap.PAGESIZE for pages in _read(f"/proc/{pid}/statm").split()[:3]]


def _has_unread_sigterm(pid: int, descriptor: int, pipe: Sequence[int]) -> bool:
    """Look into the pipe to which Python's C handler writes the number of each signal."""
    path = f"/proc/{pid}/fd/{descriptor}"
    with suppress(OSError):
        if os.stat(path)[1:3] == tuple(pipe):  # Otherwise the number is another file's by now.
            with open(os.open(path, os.O_RDWR | os.O_NONBLOCK), "r+b", buffering=0) as file:
                file.write(numbers := file.read(256) or b"")
                return signal.SIGTERM in numbers
    return False


class Processes:
    """A worker that the launcher started, and its descendants."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.died_of_sigterm = False
        """It could not act on a SIGTERM, so we sent SIGKILL instead."""
        self._sigterm_seen_at: float | None = None
        self._inherited: dict[int, int] = {}
        self._pages_due = 0.0
        try:
            self._process: psutil.Process | None = psutil.Process(pid)
        except psutil.Error:
            self._process = None

    def is_running(self) -> bool:
        try:
            return self._process is not None and self._process.status() != psutil.STATUS_ZOMBIE
        except psutil.Error:
            return False

    def exit_code(self) -> int | None:
        """Known only from its end until its parent collects it."""
        with suppress(OSError, IndexError, ValueError):
            fields = _read(f"/proc/{self.pid}/stat").rpartition(b")")[2].split()
            if fields[0] == b"Z":
                return os.waitstatus_to_exitcode(int(fields[49]))
        return None

    def end_if_sigterm_waits(self, pid: int | None, latest: Status | None) -> None:
        """Kill a worker whose SIGTERM waits for the GIL. Without our handler, it would be dead."""
        pipe = latest.sigterm_pipe if latest else None
        if not (pid and pipe and _has_unread_sigterm(pid, *pipe)) or self.is_stopped(pid):
            self._sigterm_seen_at = None
        elif self._sigterm_seen_at is None:
            self._sigterm_seen_at = time.monotonic()
        elif time.monotonic() - self._sigterm_seen_at >= _SIGTERM_PATIENCE_S:
            self.died_of_sigterm = True
            self.kill(pid)

    def true_exit_code(self, code: int | None) -> int | None:
        is_ours = self.died_of_sigterm and code in (None, -signal.SIGKILL)
        return -signal.SIGTERM if is_ours else code

    def cpu_s(self) -> float:
        """Of the worker and its descendants, those that have ended included."""
        total = 0.0
        for process in self._family():
            with suppress(psutil.Error):
                total += sum(process.cpu_times()[:4])
        return total

    def bytes_written(self) -> int:
        total = 0
        for process in self._family():
            with suppress(psutil.Error):
                total += process.io_counters().write_chars
        return total

    def _family(self) -> list[psutil.Process]:
        with suppress(psutil.Error):
            if self._process:
                return [self._process, *self._process.children(recursive=True)]
        return []

    def is_stopped(self, pid: int) -> bool:
        try:
            return psutil.Process(pid).status() == psutil.STATUS_STOPPED
        except psutil.Error:
            return False

    def memory(self) -> tuple[int, int] | None:
        """The resident bytes of the worker itself, and those that its descendants add."""
        try:
            _, resident, files = _pages(self.pid)
        except OSError:
            return None
        added, inherited, parents = 0, {}, [(self.pid, resident - files)]
        began, reading_s, copied = time.monotonic(), 0.0, 0
        while parents:
            parent, parents_own = parents.pop()
            with suppress(OSError):
                for pid in map(int, _read(f"/proc/{parent}/task/{parent}/children").split()):
                    _, total, files = _pages(pid)
                    inherited[pid] = self._shared_with(parent, pid, min(total - files, parents_own))
                    if inherited[pid] and pid in self._inherited and began >= self._pages_due:
                        # A fork copies the pages that it writes to, as Python does when it reads.
                        since = time.thread_time()
                        shared = max(total - files - private_bytes(pid), 0)
                        copied += max(inherited[pid] - shared, 0)
                        inherited[pid] = min(inherited[pid], shared)
                        reading_s += time.thread_time() - since
                    added += max(total - files - inherited[pid], 0)
                    parents.append((pid, total - files))
        self._inherited = inherited
        if reading_s:
            share = _CLOSE_READING_SHARE if copied >= _COPIED_BYTES else _READING_SHARE
            self._pages_due = began + reading_s / share
        return resident, added

    def _shared_with(self, parent: int, pid: int, at_most: int) -> int:
        """Estimate the pages that a fork shares with its parent, until they have been read."""
        if pid in self._inherited:
            return self._inherited[pid]
        return at_most if _read(f"/proc/{pid}/cmdline") == _read(f"/proc/{parent}/cmdline") else 0

    def address_space(self) -> tuple[int, int] | None:
        """The worker's `ulimit -v`, if it has one, and how much of it is left."""
        with suppress(OSError):
            if (limit := resource.prlimit(self.pid, resource.RLIMIT_AS)[0]) > 0:
                return limit, limit - _pages(self.pid)[0]
        return None

    def signal_if_caught(self, pid: int, number: int) -> bool:
        """Send the signal only if the process has a handler for it, as it would otherwise die."""
        with suppress(OSError):
            caught = _read(f"/proc/{pid}/status").partition(b"SigCgt:")[2].split()[0]
            if int(caught, 16) >> (number - 1) & 1:
                os.kill(pid, number)
                return True
        return False

    def kill(self, pid: int | None = None) -> None:
        """One process, or else the worker and all its descendants."""
        if pid is not None:
            with suppress(OSError):
                os.kill(pid, signal.SIGKILL)
            return
        for process in self._family():
            with suppress(psutil.Error):
                process.kill()

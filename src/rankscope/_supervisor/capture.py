"""The supervisor's side of the relay: the workers' pipes, and the copy of what they carry."""

import fcntl
import json
import os
import select
import socket
import subprocess
import sys
import termios
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress

from rankscope._base.errors import Guard, count_dropped, warn_once
from rankscope._base.helpers import start_helper
from rankscope._base.state import process
from rankscope._base.threads import Condition, start_thread
from rankscope._instruments.tail.stream import LineStream
from rankscope._supervisor import relay

_TAKEOVER = os.path.join(os.path.dirname(__file__), "takeover.py")
_RESTART_AFTER_S = 1.0


class Pipe:
    """What a worker writes to in place of `console`. For a terminal, it is a terminal too."""

    def __init__(self, console: int | None) -> None:
        self.console = console
        self.shares_stderr = bool(console and sys.__stderr__ and os.path.sameopenfile(console, 2))
        self.reader = self.writer = -1
        if console is not None and os.isatty(console):
            self.reader, self.writer = os.openpty()
            modes = termios.tcgetattr(self.writer)
            modes[1] &= ~termios.OPOST  # The real terminal does that.
            termios.tcsetattr(self.writer, termios.TCSANOW, modes)
            _copy_size(console, self.writer)
        else:
            self.reader, self.writer = os.pipe()
        # By name, since torch opens it, sometimes from the worker's own process.
        self.path = f"/proc/{os.readlink('/proc/self')}/fd/{self.writer}"
        _open_pipes.add(self)

    def close_reader(self) -> None:
        descriptor, self.reader = self.reader, -1
        with suppress(OSError):
            os.close(descriptor)

    def close(self) -> None:
        self.close_reader()
        descriptor, self.writer = self.writer, -1
        with suppress(OSError):
            os.close(descriptor)


def _copy_size(source: int, target: int) -> None:
    fcntl.ioctl(target, termios.TIOCSWINSZ, fcntl.ioctl(source, termios.TIOCGWINSZ, bytes(8)))


def _close_pipes_in_child() -> None:
    for pipe in list(_open_pipes):
        pipe.close()


_open_pipes: "weakref.WeakSet[Pipe]" = weakref.WeakSet()
os.register_at_fork(after_in_child=_close_pipes_in_child)


class CopyReader:
    """Turns the relay's messages into log records."""

    def __init__(self, streams: Sequence[LineStream], pipes: Sequence[Pipe] = ()) -> None:
        self.progress = self.syncs = 0
        self.ended = False
        self._streams, self._pipes = streams, pipes

    def read(self, link: socket.socket, may_read: bool = True) -> None:
        """Take one message, if one comes soon."""
        poller = select.poll()
        poller.register(link, select.POLLIN if may_read else 0)
        is_holding = any(stream.is_holding for stream in self._streams)
        if poller.poll(20 if not may_read else 200 if is_holding else 500):
            self._take(link.recv(relay.HEADER.size + relay.MESSAGE_BYTES))
        for stream in self._streams if is_holding else ():
            stream.flush_if_quiet()

    def _take(self, message: bytes) -> None:
        self.progress += 1
        if not message:
            self.ended = True
            return
        kind, stream, number = relay.HEADER.unpack_from(message)
        data = message[relay.HEADER.size :]
        if kind == relay.DATA:
            if self._pipes and self._pipes[stream].shares_stderr:
                process.console_mid_line = not data.endswith(b"\n")
            try:
                self._streams[stream].feed(data, number)
            except Exception:
                count_dropped("logs", "export_failed", data.count(b"\n"))
                raise
        elif kind == relay.DROPPED:
            count_dropped("logs", "queue_full", number)
        elif kind == relay.CLOSED and self._pipes:
            self._pipes[stream].close_reader()
        self.syncs += kind == relay.SYNCED
        self.ended |= kind == relay.END

    def finish(self) -> None:
        for stream in self._streams:
            with Guard("exporting the workers' last lines"):
                stream.end()


class Capture:
    """We keep the pipes' reading ends too, so that a relay that is killed can be replaced."""

    def __init__(
        self,
        pipes: Sequence[Pipe],
        streams: Sequence[LineStream],
        listener: socket.socket,
        takeover_state: Callable[[], bytes],
        is_congested: Callable[[], bool],
    ) -> None:
        self._pipes, self._listener = pipes, listener
        self._takeover_state, self._is_congested = takeover_state, is_congested
        self._reader = CopyReader(streams, pipes)
        self._finishing = self._workers_live_on = False
        self._done = threading.Event()
        self._sent_state = b""
        self._start_relay()
        start_thread("output", self._run)

    @property
    def progress(self) -> int:
        return self._reader.progress

    def _start_relay(self) -> None:
        files: dict[object, list[tuple[int, int, int | None]]] = {}
        for stream, pipe in enumerate(self._pipes):
            if pipe.reader >= 0:
                file = pipe.console and os.fstat(pipe.console)[1:3]
                files.setdefault(file, []).append((stream, pipe.reader, pipe.console))
        link, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        inherited = [link.fileno(), self._listener.fileno()]
        plan = {
            "link": theirs.fileno(),
            "files": list(files.values()),
            "parent": os.getpid(),
            "takeover": [sys.executable, _TAKEOVER],
            "inherited": inherited,
        }
        readers = [reader for streams in files.values() for _, reader, _ in streams]
        with theirs:
            arguments = ["-I", "-S", relay.__file__, json.dumps(plan)]
            self._relay = start_helper(arguments, [theirs.fileno(), *inherited, *readers], True)
        self._link, self._started_at, self._sent_state = link, time.monotonic(), b""
        self._copiers = len(files)
        self._reader.syncs, self._reader.ended, self._sync_sent = 0, False, False
        self._send_state()

    def _send_state(self) -> None:
        if (state := self._takeover_state()) is not self._sent_state:
            with suppress(OSError):
                self._link.send(relay.TAKEOVER + state, socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
                self._sent_state = state

    def _sync(self) -> None:
        if not self._sync_sent:
            self._sync_sent = True
            with suppress(OSError):
                self._link.send(relay.SYNC, socket.MSG_NOSIGNAL)

    def finish(self, workers_live_on: bool = False) -> Condition:
        """The result turns true once all that was written so far is shown and recorded."""
        self._workers_live_on, self._finishing = workers_live_on, True
        self._sync()
        return self._done.is_set

    def _run(self) -> None:
        while not (self._finishing and self._reader.syncs >= self._copiers):
            with Guard("reading the workers' output"):
                # While the collector is behind, lines wait in the relay.
                self._reader.read(self._link, self._finishing or not self._is_congested())
                self._send_state()
            if self._reader.ended and not self._replace_relay():
                break
            if self._finishing:
                self._sync()
        self._reader.finish()
        if self._workers_live_on:  # The relay goes on, and finds us a successor.
            self._done.set()
            return
        with suppress(OSError):
            self._link.send(relay.GOODBYE, socket.MSG_NOSIGNAL)
        for pipe in self._pipes:
            pipe.close()
        self._link.close()
        self._done.set()
        with suppress(subprocess.TimeoutExpired):  # A worker's daemon may hold its pipe for long.
            self._relay.wait(1.0)

    def _replace_relay(self) -> bool:
        warn_once("the output relay was killed, and some lines may be lost; starting another")
        self._link.close()
        self._relay.wait()
        while True:
            time.sleep(max(self._started_at + _RESTART_AFTER_S - time.monotonic(), 0))
            self._started_at, is_last_try = time.monotonic(), self._finishing and self._sync_sent
            with Guard("starting the output relay"):
                self._start_relay()
                return True
            if is_last_try:
                return False

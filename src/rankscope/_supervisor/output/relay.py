"""The relay: a small process between the workers' pipes and the console. It is run as a script.

It outlives the supervisor, so that the supervisor's death cannot break a worker's `print`. It waits
for the console, as the worker would have, and never for the supervisor, which gets a copy.

Under `set -x`, a shell prints a secret's name and value on standard error, and may then print the
bare value on standard output. So the `set -x` lines are sent ahead of any output written after
them, and the supervisor learns the secret in time to mask it.
"""

import errno
import fcntl
import json
import os
import re
import select
import socket
import struct
import sys
import termios
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress

TYPE_CHECKING = False  # Importing `typing` would slow the start of every job.
if TYPE_CHECKING:
    from typing import TypedDict

    class RelayPlan(TypedDict):
        """The script's argument. It cannot import the model, since it runs with `-I -S`."""

        link: int
        files: list[list[tuple[int, int, int | None]]]
        """For each console file, its streams: the number, the pipe to read, and the console."""
        parent: int
        takeover: list[str]
        """The command to run if the parent dies, and the descriptors that it inherits."""
        inherited: list[int]


# Messages to the supervisor, and then orders from it.
HEADER = struct.Struct("<BIQ")  # Kind, stream, and a time in nanoseconds or a count of lines.
DATA, DROPPED, CLOSED, SYNCED, END, TRACED = range(6)
SYNC, GOODBYE, TAKEOVER, ADD = b"S", b"G", b"T", b"A"
MESSAGE_BYTES = 2**16
MAX_CONTROL_BYTES = 2**18

_MAX_BACKLOG_BYTES = 32 * 2**20
# `print` writes a line and its end apart. Waiting for the end keeps other ranks from cutting in.
_HOLD_S = 0.02
_BATCH_S = 0.1
_DRAIN_BYTES = 2**21
_CATCH_UP_S = 0.02
_MAX_TRACED = 4096
_TRACED_LINE = re.compile(rb"^\+.*(?:=| -).*", re.MULTILINE)


def traced_lines(text: bytes) -> list[bytes]:
    """Return the commands printed under `set -x` that have an assignment or an option."""
    return _TRACED_LINE.findall(text) if text.startswith(b"+") or b"\n+" in text else []


class Backlog:
    """Messages waiting for the supervisor. When full, it drops the oldest lines and counts them."""

    def __init__(self) -> None:
        self.wanted = True
        self.wake_reader, self._wake_writer = os.pipe()
        self._lock = threading.Lock()
        self._messages: deque[tuple[int, int, int, bytearray]] = deque()
        self._growing: dict[int, bytearray] = {}
        """For each stream, its latest message, to which more data can still be appended."""
        self._traced: deque[bytes] = deque(maxlen=_MAX_TRACED)
        self._dropped = self._bytes = self._sealed = 0

    def __bool__(self) -> bool:
        return bool(self._messages or self._dropped)

    def add(self, kind: int, stream: int = 0, data: bytes = b"") -> None:
        if not self.wanted:
            return
        with self._lock:
            if len(self._messages) == self._sealed or kind != DATA:
                # "!" asks for a send at once, and "." for one after the batch interval.
                os.write(self._wake_writer, b"!" if kind != DATA else b".")
            growing = self._growing.get(stream) if kind == DATA else None
            if growing is not None and len(growing) + len(data) <= MESSAGE_BYTES:
                growing += data
            else:
                self._growing[stream] = bytearray(data)
                self._messages.append((kind, stream, time.time_ns(), self._growing[stream]))
                self._growing = self._growing if kind == DATA else {}
            self._bytes += len(data)
            while self._bytes > _MAX_BACKLOG_BYTES:
                self._drop_oldest()

    def add_traced(self, lines: list[bytes]) -> None:
        with self._lock:
            self._traced.extend(line[:MESSAGE_BYTES] for line in lines if self.wanted)

    def seal(self) -> None:
        """Close the batch. `send` sends only the messages that were added before this call."""
        with self._lock:
            self._sealed, self._growing = len(self._messages), {}

    def _drop_oldest(self) -> None:
        at = next(at for at, message in enumerate(self._messages) if message[0] == DATA)
        self._dropped += self._remove(at).count(b"\n")

    def _remove(self, at: int) -> bytearray:
        _, stream, _, data = self._messages[at]
        del self._messages[at]
        self._bytes -= len(data)
        self._sealed -= at < self._sealed
        if self._growing.get(stream) is data:
            del self._growing[stream]
        return data

    def send(self, link: socket.socket) -> bool:
        """Send the batch. False if the supervisor has no room for the rest."""
        try:
            while self._sealed or self._dropped:
                with self._lock:
                    if self._dropped:
                        link.send(HEADER.pack(DROPPED, 0, self._dropped))
                        self._dropped = 0
                    elif self._traced:
                        link.send(HEADER.pack(TRACED, 0, 0) + self._traced[0])
                        self._traced.popleft()
                    elif self._sealed:
                        link.send(HEADER.pack(*self._messages[0][:3]) + self._messages[0][3])
                        self._remove(0)
        except BlockingIOError:
            return False
        return True


class Copier(threading.Thread):
    """Copies the streams that lead to one file. A console that blocks holds up only these."""

    def __init__(self, streams: dict[int, tuple[int, int | None]], backlog: Backlog) -> None:
        """`streams` gives, for each descriptor to read, the stream's number and its console."""
        super().__init__()
        self._streams, self._backlog = streams, backlog
        self.consoles = {console for _, console in streams.values()}
        self._held: dict[int, tuple[float, bytes]] = {}
        self._sync_reader, self.sync_writer = os.pipe()
        self._poller = select.epoll()  # Unlike `poll`, it lists in the order of arrival.
        self._size = b""
        self._sync_lock = threading.Lock()
        self._read_lock = threading.Lock()
        self._read_bytes: Counter[int] = Counter()
        self._open_lines: dict[int, bytes] = {}
        for descriptor in (*streams, self._sync_reader):
            os.set_blocking(descriptor, False)
            self._poller.register(descriptor, select.EPOLLIN)

    def sync(self) -> None:
        with self._sync_lock:
            if self.sync_writer < 0:
                self._backlog.add(SYNCED)
            else:
                os.write(self.sync_writer, SYNC)

    def add(self, descriptor: int, stream: int, console: int) -> None:
        with self._sync_lock:
            if self.sync_writer < 0:
                os.close(descriptor)
                self._backlog.add(CLOSED, stream)
            else:
                os.set_blocking(descriptor, False)
                self._streams[descriptor] = (stream, console)
                self._poller.register(descriptor, select.EPOLLIN)

    def catching_up(self) -> Callable[[], bool]:
        """Return a test of whether all that is now in standard error's pipes has been read."""
        streams = list(self._streams.items())
        behind = {each: self._read_bytes[each] for each, (_, console) in streams if console != 1}

        def has_caught_up() -> bool:
            poller = select.poll()
            for descriptor in behind:
                poller.register(descriptor, select.POLLIN)
            with self._read_lock:
                unread = dict(poller.poll(0))
            for descriptor, before in list(behind.items()):
                # A busy pipe may never be found empty, but it cannot have held more than this.
                is_past = self._read_bytes[descriptor] - before > _DRAIN_BYTES
                if is_past or descriptor not in unread or descriptor not in self._streams:
                    del behind[descriptor]
            return not behind

        return has_caught_up

    def _has_ended(self) -> bool:
        with self._sync_lock:
            if not self._streams:
                os.close(self.sync_writer)
                self.sync_writer = -1
            return self.sync_writer < 0

    def run(self) -> None:
        is_terminal = any(map(os.isatty, list(self._streams)))
        while not self._has_ended():
            idle_wait = 0.5 if is_terminal else None
            for descriptor, _ in self._poller.poll(_HOLD_S / 2 if self._held else idle_wait):
                if descriptor == self._sync_reader:
                    self._answer_syncs()
                else:
                    self._read(descriptor)
            for descriptor, (since, _) in list(self._held.items()):
                if time.monotonic() - since >= _HOLD_S:
                    self._release(descriptor)
            if is_terminal:
                self._follow_window()
        self._answer_syncs()

    def _answer_syncs(self) -> None:
        for _ in os.read(self._sync_reader, 64):
            for descriptor in list(self._streams):
                budget = _DRAIN_BYTES  # Do not follow a busy writer for ever.
                while budget > 0 and (size := self._read(descriptor)):
                    budget -= size
                self._release(descriptor)
            self._backlog.add(SYNCED)

    def _read(self, descriptor: int) -> int:
        if descriptor not in self._streams:
            return 0
        since, held = self._held.get(descriptor, (0.0, b""))
        try:
            with self._read_lock:
                data = os.read(descriptor, MESSAGE_BYTES - len(held))
                self._note_traced(descriptor, data)
        except BlockingIOError:
            return 0
        except OSError:  # A pty raises EIO when it has no writer left.
            data = b""
        if not data:
            self._release(descriptor)
            self._close(descriptor)
            return 0
        self._held.pop(descriptor, None)
        text = held + data
        end = max(text.rfind(b"\n"), text.rfind(b"\r")) + 1
        end = len(text) if len(text) - end > MESSAGE_BYTES // 2 else end
        if end < len(text):
            self._held[descriptor] = (since if held and not end else time.monotonic(), text[end:])
        self._pass_on(descriptor, text[:end])
        return len(data)

    def _note_traced(self, descriptor: int, data: bytes) -> None:
        self._read_bytes[descriptor] += len(data)
        whole, _, rest = (self._open_lines.get(descriptor, b"") + data).rpartition(b"\n")
        self._open_lines[descriptor] = rest[: MESSAGE_BYTES if rest.startswith(b"+") else 1]
        if traced := traced_lines(whole):
            self._backlog.add_traced(traced)

    def _release(self, descriptor: int) -> None:
        self._pass_on(descriptor, self._held.pop(descriptor, (0.0, b""))[1])

    def _pass_on(self, descriptor: int, data: bytes) -> None:
        if not data or descriptor not in self._streams:
            return
        stream, console = self._streams[descriptor]
        self._backlog.add(DATA, stream, data)
        while data and console is not None:
            try:
                data = data[os.write(console, data) :]
            except BlockingIOError:
                select.select([], [console], [])
            except OSError as error:
                if error.errno in (errno.EPIPE, errno.EIO):  # Pass the broken pipe on to workers.
                    for each in list(self._streams):
                        self._close(each)
                return  # A full disk may have room for the next line.

    def _close(self, descriptor: int) -> None:
        if descriptor in self._streams:
            self._backlog.add(CLOSED, self._streams.pop(descriptor)[0])
            self._held.pop(descriptor, None)
            self._open_lines.pop(descriptor, None)
            self._poller.unregister(descriptor)
            os.close(descriptor)

    def _follow_window(self) -> None:
        try:
            console = next(console for _, console in list(self._streams.values()) if console)
            if (size := fcntl.ioctl(console, termios.TIOCGWINSZ, bytes(8))) != self._size:
                self._size = size
                for descriptor in list(self._streams):
                    fcntl.ioctl(descriptor, termios.TIOCSWINSZ, size)
        except (OSError, StopIteration):
            pass


def _start_takeover(command: list[str], descriptors: list[int], state: bytes) -> None:
    """The supervisor has died. Another process exports what its workers still print."""
    import subprocess

    process = subprocess.Popen(
        [*command, *map(str, descriptors)],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        pass_fds=descriptors,
    )
    assert process.stdin
    with process.stdin:
        process.stdin.write(state)


def _serve(plan: "RelayPlan", backlog: Backlog, copiers: list[Copier]) -> None:
    link = socket.socket(fileno=plan["link"])
    link.setblocking(False)
    poller = select.poll()
    poller.register(backlog.wake_reader, select.POLLIN)
    state, has_room, orphaned, ended, due = b"", True, False, False, 0.0
    awaited: list[Callable[[], bool]] | None = None  # None while no batch is sealed.
    while not (ended and not backlog):
        poller.register(link, select.POLLIN | (0 if has_room else select.POLLOUT))
        wait = max(due - time.monotonic(), 0) if backlog and has_room else 0.5
        for descriptor, events in poller.poll(wait * 1000):
            if descriptor == backlog.wake_reader:
                due = 0.0 if b"!" in os.read(descriptor, 4096) else time.monotonic() + _BATCH_S
            elif events & (select.POLLIN | select.POLLHUP):
                order, passed, _, _ = socket.recv_fds(link, MAX_CONTROL_BYTES, 1)
                if order in (GOODBYE, b""):
                    return
                state = order[1:] if order.startswith(TAKEOVER) else state
                for copier in copiers if order == SYNC else ():
                    copier.sync()
                if passed:
                    stream, console = json.loads(order[1:])
                    serving = (copier for copier in copiers if console in copier.consoles)
                    next(serving).add(passed[0], stream, console)
        if time.monotonic() >= due or not has_room:
            if awaited is None:
                backlog.seal()
                awaited = [copier.catching_up() for copier in copiers]
            has_room = True
            if awaited := [has_caught_up for has_caught_up in awaited if not has_caught_up()]:
                due = time.monotonic() + _CATCH_UP_S
            elif has_room := backlog.send(link):
                awaited = None
        if not orphaned and os.getppid() != plan["parent"]:
            orphaned = True
            if state:
                _start_takeover(plan["takeover"], plan["inherited"], state)
            for descriptor in plan["inherited"]:
                os.close(descriptor)
        if orphaned and not ended and not any(copier.is_alive() for copier in copiers):
            ended = True
            backlog.add(END)


def main(plan: "RelayPlan") -> None:
    # With normal scheduling, a worker's `print` would wake us on its core, and we would preempt it.
    with suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    backlog = Backlog()
    copiers = [
        Copier({source: (stream, console) for stream, source, console in streams}, backlog)
        for streams in plan["files"]
    ]
    for copier in copiers:
        copier.start()
    try:
        _serve(plan, backlog, copiers)
    except OSError:
        pass  # The supervisor is gone. The copiers go on writing to the console.
    finally:
        backlog.wanted = False


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))

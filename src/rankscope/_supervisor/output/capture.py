"""The supervisor's side of the relay: the workers' pipes, and the copy of what they carry."""

import json
import os
import select
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from rankscope._base.errors import Guard, count_dropped, warn_once
from rankscope._base.masking import secrets
from rankscope._base.state import process
from rankscope._base.system.helpers import start_helper
from rankscope._base.system.threads import Condition, start_thread
from rankscope._supervisor.output import relay
from rankscope._supervisor.output.lines import WorkerLines
from rankscope._supervisor.output.pipes import Pipe

_TAKEOVER = os.path.join(os.path.dirname(__file__), "takeover.py")
_RESTART_AFTER_S = 1.0


class CopyReader:
    """Turns the relay's messages into log records."""

    def __init__(self, streams: dict[int, WorkerLines], pipes: dict[int, Pipe]) -> None:
        self.progress = self.syncs = 0
        self.ended = False
        self._streams, self._pipes = streams, pipes

    def read(self, link: socket.socket, may_read: bool = True) -> None:
        """Handle one message, if one comes soon. Without `may_read`, only notice a hang-up."""
        poller = select.poll()
        poller.register(link, select.POLLIN if may_read else 0)
        holding = [stream for stream in list(self._streams.values()) if stream.is_holding]
        if poller.poll(20 if not may_read else 200 if holding else 500):
            self._take(link.recv(relay.HEADER.size + relay.MESSAGE_BYTES))
        for stream in holding:
            stream.flush_if_quiet()

    def _take(self, message: bytes) -> None:
        self.progress += 1
        if not message:
            self.ended = True
            return
        kind, stream, number = relay.HEADER.unpack_from(message)
        data = message[relay.HEADER.size :]
        if kind == relay.DATA:
            if stream in self._pipes and self._pipes[stream].shares_stderr:
                process.console_mid_line = not data.endswith(b"\n")
            try:
                self._streams[stream].feed(data, number)
            except Exception:
                count_dropped("logs", "export_failed", data.count(b"\n"))
                raise
        elif kind == relay.TRACED:
            secrets.learn(secrets.in_trace(data.decode(errors="replace")))
        elif kind == relay.DROPPED:
            count_dropped("logs", "queue_full", number)
        elif kind == relay.CLOSED and stream in self._pipes:
            self._pipes.pop(stream).close_reader()
            self._streams.pop(stream).end()
        elif kind == relay.SYNCED:
            for each in list(self._streams.values()):
                each.flush_traceback(now=True)
        self.syncs += kind == relay.SYNCED
        self.ended |= kind == relay.END

    def finish(self) -> None:
        for stream in list(self._streams.values()):
            with Guard("exporting the workers' last lines"):
                stream.end()


class Capture:
    """Starts the relay, and reads its copy of the output on a thread.

    It keeps the pipes' reading ends open too, so that it can replace a relay that is killed.
    """

    def __init__(
        self,
        piped: Sequence[tuple[Pipe, WorkerLines]],
        listener: socket.socket,
        takeover_state: Callable[[Mapping[int, WorkerLines]], bytes],
        is_congested: Callable[[], bool],
    ) -> None:
        self._first = [pipe for pipe, _ in piped]
        self._pipes = dict(enumerate(self._first))
        self._lines = {number: lines for number, (_, lines) in enumerate(piped)}
        self._next_number = len(piped)
        self._listener = listener
        self._takeover_state, self._is_congested = takeover_state, is_congested
        self._reader = CopyReader(self._lines, self._pipes)
        self._last_sync = 0
        self._workers_live_on = False
        self._done = threading.Event()
        self._lock = threading.RLock()
        # Syncs asked for, syncs that earlier relays answered, and the relay's copier threads.
        # Each copier answers each sync once.
        self._asked = self._answered_before = self._copiers = 0
        self._start_relay()
        start_thread("output", self._run)

    @property
    def progress(self) -> int:
        return self._reader.progress

    def _start_relay(self) -> None:
        files: dict[object, list[tuple[int, int, int | None]]] = {}
        for stream, pipe in list(self._pipes.items()):
            file = pipe.console and os.fstat(pipe.console)[1:3]
            files.setdefault(file, []).append((stream, pipe.reader, pipe.console))
        link, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        inherited = [link.fileno(), self._listener.fileno()]
        plan: relay.RelayPlan = {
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
        self._answered_before = self._answered()
        self._reader.syncs, self._reader.ended, self._copiers = 0, False, len(files)
        self._send_state()
        for _ in range(self._asked - self._answered_before):
            self._send(relay.SYNC)

    def _send(self, order: bytes) -> None:
        with suppress(OSError):
            self._link.send(order, socket.MSG_NOSIGNAL)

    def _send_state(self) -> None:
        if (state := self._takeover_state(dict(self._lines))) is not self._sent_state:
            with suppress(OSError):
                self._link.send(relay.TAKEOVER + state, socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
                self._sent_state = state

    def find(self, inode: tuple[int, ...]) -> tuple[Pipe, WorkerLines] | None:
        for number, pipe in list(self._pipes.items()):
            if pipe.inode == inode and (lines := self._lines.get(number)):
                return pipe, lines
        return None

    def add(self, pipe: Pipe, lines: WorkerLines) -> bool:
        """Add a pipe that leads to a console that the relay already writes to."""
        with self._lock:
            number, self._next_number = self._next_number, self._next_number + 1
            self._pipes[number], self._lines[number] = pipe, lines
            order = relay.ADD + json.dumps([number, pipe.console]).encode()
            try:
                socket.send_fds(self._link, [order], [pipe.reader], socket.MSG_NOSIGNAL)
            except OSError:
                del self._pipes[number], self._lines[number]
                return False
        return True

    def _answered(self) -> int:
        if not self._copiers:
            return self._asked
        return self._answered_before + self._reader.syncs // self._copiers

    def sync(self) -> Condition:
        with self._lock:
            self._asked = asked = self._asked + 1
            self._send(relay.SYNC)
        return lambda: self._done.is_set() or self._answered() >= asked

    def finish(self, workers_live_on: bool = False) -> Condition:
        """The returned condition holds once all that was written so far is shown and recorded."""
        with self._lock:
            self._workers_live_on, self._last_sync = workers_live_on, self._asked + 1
            self.sync()
        return self._done.is_set

    def _run(self) -> None:
        while not 0 < self._last_sync <= self._answered():
            with Guard("reading the workers' output"):
                # While the collector is behind, lines wait in the relay.
                is_awaited = self._answered() < self._asked
                self._reader.read(self._link, is_awaited or not self._is_congested())
                self._send_state()
            if self._reader.ended and not self._replace_relay():
                break
        self._reader.finish()
        if self._workers_live_on:  # The relay goes on, and starts `takeover` when we exit.
            self._done.set()
            return
        self._send(relay.GOODBYE)
        for pipe in (*self._first, *self._pipes.values()):
            pipe.close()
        self._link.close()
        self._done.set()
        with suppress(subprocess.TimeoutExpired):  # A worker's daemon can keep the relay alive.
            self._relay.wait(1.0)

    def _replace_relay(self) -> bool:
        warn_once("the output relay was killed, and some lines may be lost; starting another")
        self._link.close()
        self._relay.wait()
        while True:
            time.sleep(max(self._started_at + _RESTART_AFTER_S - time.monotonic(), 0))
            self._started_at, is_last_try = time.monotonic(), self._last_sync > 0
            with Guard("starting the output relay"), self._lock:
                self._start_relay()
                return True
            if is_last_try:
                return False

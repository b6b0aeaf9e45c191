"""The supervisor's end of the workers' connections. It uses no disk, and never blocks."""

import os
import re
import select
import socket
import threading
import time
from array import array
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from rankscope._base.errors import Guard, warn_once
from rankscope._base.masking import secrets
from rankscope._base.system.helpers import address_of, listen, peer_of
from rankscope._model import codec, messages
from rankscope._model.command import Request, SupervisorReply
from rankscope._model.messages import (
    EarlyParts,
    Hello,
    Secrets,
    StackReply,
    StackRequest,
    Status,
    ToWorker,
)
from rankscope._model.parts import Parts
from rankscope._supervisor.workers.log_records import LogRecords
from rankscope._supervisor.workers.printed import OutputSource


def send_message(
    line: socket.socket, message: ToWorker | SupervisorReply, descriptors: Sequence[int] = ()
) -> None:
    with suppress(OSError):
        flags = socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL
        passed = array("i", descriptors)
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, passed)] if passed else []
        line.sendmsg([codec.to_json(message).encode()], rights, flags)


class IncomingRequest(NamedTuple):
    """A request from a process under `rankscope exec` or `watch()`."""

    pid: int
    """The sender, in the supervisor's pid namespace."""
    request: Request
    line: socket.socket
    """Whoever handles the request must reply on this socket, and close it."""


@dataclass
class Inbox:
    """What the supervisor has received from one process."""

    statuses: deque[Status] = field(default_factory=lambda: deque(maxlen=8))
    pid: int | None = None
    """The process that is connected. None after it exits, or calls `exec`."""
    stack_pipe: int = -1
    line: socket.socket | None = None
    closed_at: float = 0.0
    latest: Status | None = None
    early: Parts = field(default_factory=Parts)
    """What it has sent since its latest status."""
    frames: list[str] | None = None
    """The worker's answer to `request_frames`."""
    output: OutputSource = field(default_factory=OutputSource)

    def request_frames(self) -> None:
        self.frames = None
        self.tell(StackRequest())

    def tell(self, message: ToWorker) -> None:
        if self.line:
            send_message(self.line, message)

    def read_stack(self) -> str:
        try:
            return os.read(self.stack_pipe, 2**16).decode(errors="replace")
        except OSError:
            return ""

    def set_stack_pipe(self, descriptor: int) -> None:
        with suppress(OSError):
            os.close(self.stack_pipe)
        self.stack_pipe = descriptor
        if descriptor >= 0:
            os.set_blocking(descriptor, False)
            os.set_inheritable(descriptor, False)


class StatusServer:
    def __init__(
        self,
        add_patterns: Callable[[Sequence[re.Pattern[str]]], None],
        listener: socket.socket | None = None,
        takes_records: bool = True,
        on_event: Callable[[IncomingRequest | None], None] | None = None,
    ) -> None:
        """`on_event` gets each request, and None whenever a worker's connection closes."""
        listener = listener or listen()
        listener.setblocking(False)
        self.address = address_of(listener)
        self.records = LogRecords(self.poll) if takes_records else None
        self._on_event = on_event
        self.listener = listener
        self._add_patterns = add_patterns
        self._inboxes: dict[int, Inbox] = {}
        self._lines: dict[int, tuple[socket.socket, Inbox, int]] = {}
        self._poller = select.poll()
        self._poller.register(listener, select.POLLIN)
        self._lock = threading.RLock()

    def inbox(self, key: int) -> Inbox:
        """The key is the local rank under torchrun, and the pid under `rankscope exec`."""
        return self._inboxes.setdefault(key, Inbox())

    def forget(self, key: int) -> None:
        if inbox := self._inboxes.pop(key, None):
            inbox.set_stack_pipe(-1)

    def wait(self, timeout: float) -> None:
        """Block until there may be something to `poll`."""
        poller = select.poll()
        for descriptor in (self.listener.fileno(), *list(self._lines)):
            poller.register(descriptor, select.POLLIN)
        poller.poll(timeout * 1000)

    def catch_up(self) -> None:
        self.poll()
        if self.records:
            self.records.read()

    def poll(self) -> None:
        """Read all messages that have arrived."""
        with self._lock, Guard("hearing from the workers"):
            while self.listener.fileno() >= 0 and (ready := self._poller.poll(0)):
                for descriptor, _ in sorted(ready, key=lambda each: each[0] not in self._lines):
                    if descriptor in self._lines:
                        self._receive(descriptor)
                    else:
                        self._accept()

    def _accept(self) -> None:
        line, name = self.listener.accept()
        pid, user = peer_of(line)
        # A worker that has given up root is still ours, and must be able to tell us its secrets.
        if user != os.geteuid() and all(pid != known for _, _, known in self._lines.values()):
            warn_once(f"ignoring a process of user {user}, who is not the job's", key="other user")
            line.close()
            return
        key = os.fsdecode(name or "").rpartition("/")[2]
        inbox = self.inbox(int(key)) if key.isdigit() else Inbox()
        inbox.pid, inbox.line = pid, line
        self._lines[line.fileno()] = (line, inbox, pid)
        self._poller.register(line, select.POLLIN)

    def _receive(self, descriptor: int) -> None:
        line, inbox, pid = self._lines[descriptor]
        try:
            data, passed, _, _ = socket.recv_fds(line, messages.MAX_BYTES, 2, socket.MSG_DONTWAIT)
        except ConnectionResetError:
            # The worker exited with a message of ours unread. The next read gets its last ones.
            return
        except OSError:
            data, passed = b"", []
        if passed:
            inbox.set_stack_pipe(passed[0])
        for records in passed[1:]:
            self.records.add(records, inbox.output) if self.records else os.close(records)
        if not data:
            inbox.pid = None if inbox.pid == pid else inbox.pid
            inbox.closed_at = time.monotonic()
            self._poller.unregister(descriptor)
            self._lines.pop(descriptor)[0].close()
            if self._on_event and inbox.latest:
                self._on_event(None)
            return
        try:
            message = messages.for_supervisor(data)
        except codec.Invalid:
            warn_once("a worker runs another version of rankscope; only its output is observed")
            return
        if isinstance(message, Secrets):
            self._add_patterns([re.compile(*each) for each in message.patterns])
            secrets.learn(message.values)
        elif isinstance(message, Status):
            inbox.statuses.append(message)
            inbox.latest, inbox.early = message, Parts()
        elif isinstance(message, EarlyParts):
            inbox.early = inbox.early.updated(*message.parts)
        elif isinstance(message, StackReply):
            inbox.frames = message.frames
        elif not isinstance(message, Hello):
            self._poller.unregister(descriptor)
            del self._lines[descriptor]
            self._on_event(IncomingRequest(pid, message, line)) if self._on_event else line.close()

    def close(self) -> None:
        if self.records:
            self.records.close()
        with self._lock:
            for line, _, _ in self._lines.values():
                line.close()
            for inbox in self._inboxes.values():
                inbox.set_stack_pipe(-1)
            self._lines.clear()
            self.listener.close()

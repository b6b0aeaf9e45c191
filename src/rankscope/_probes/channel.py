"""The worker's end of its connection to the supervisor. Only `notify` ever waits."""

import errno
import fcntl
import json
import os
import re
import socket
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from rankscope._base import status
from rankscope._base.descriptors import inode, move_aside
from rankscope._probes.stack import current_frames

_FLAGS = socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL
_SECRETS_AT_ONCE = 16
_RECORD_BACKLOG_BYTES = 2**20


def _new_socket() -> socket.socket:
    line = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    line = socket.socket(fileno=move_aside(line.detach()))
    line.setblocking(False)
    return line


class RankTaken(Exception):
    """Another process is already the worker of this rank."""


class Channel:
    def __init__(self, address: str, key: int) -> None:
        self._address, self._name = f"\0{address}", f"\0{address}/{key}"
        self._line: socket.socket | None = None
        # faulthandler writes a stack here when the supervisor asks, and needs no GIL for it.
        self._stack_reader, self.stack_writer = map(move_aside, os.pipe())
        os.set_blocking(self.stack_writer, False)
        # We keep the reading ends too, so that no write can raise SIGPIPE.
        self._record_reader, self._record_writer = map(move_aside, os.pipe())
        os.set_blocking(self._record_writer, False)
        with suppress(OSError):
            fcntl.fcntl(self._record_writer, fcntl.F_SETPIPE_SZ, _RECORD_BACKLOG_BYTES)
        self._inodes = [inode(self._stack_reader), inode(self._record_reader)]
        self._passed_records = False
        try:
            self._connect()
        except OSError as error:
            self.release()
            if error.errno == errno.EADDRINUSE:
                raise RankTaken from None
            raise

    def _connect(self) -> socket.socket:
        line = _new_socket()
        try:
            line.bind(self._name)  # Only one process can hold the name.
            line.connect(self._address)
            readers = [self._stack_reader, self._record_reader]
            are_ours = list(map(inode, readers)) == self._inodes
            socket.send_fds(line, [b"{}"], readers[: are_ours * (2 - self._passed_records)], _FLAGS)
            self._passed_records = True
        except OSError:
            line.close()
            raise
        self._line = line
        return line

    def send(self, message: status.Status) -> None:
        data = json.dumps(message, separators=(",", ":")).encode()
        while len(data) > status.MAX_BYTES:
            parts = message["parts"]
            del parts[max(parts, key=lambda name: len(json.dumps(parts[name])))]
            data = json.dumps(message).encode()
        try:
            (self._line or self._connect()).send(data, _FLAGS)
        except BlockingIOError:
            pass  # The supervisor is busy. The next status says as much as this one.
        except OSError:
            self.close()  # It is gone, or the job has closed our descriptor. Connect again.

    def send_record(self, data: bytes) -> bool:
        """False if there was no room for all of it. Its first line end closes one that was cut."""
        try:
            is_ours = inode(self._record_writer) == self._inodes[1]
            return is_ours and os.write(self._record_writer, b"\n%b\n" % data) == len(data) + 2
        except OSError:
            return False

    def receive(self) -> list[dict[str, Any]]:
        """What the supervisor has said since the last call. A call for the stack is answered."""
        messages = []
        with suppress(OSError):
            while self._line and (data := self._line.recv(2**16, socket.MSG_DONTWAIT)):
                if "frames" in (message := json.loads(data)):
                    self._line.send(json.dumps({"frames": current_frames()}).encode(), _FLAGS)
                else:
                    messages.append(message)
        return messages

    def release(self) -> None:
        self.close()
        pipes = (
            (self._stack_reader, self.stack_writer),
            (self._record_reader, self._record_writer),
        )
        for ends, ours in zip(pipes, self._inodes, strict=True):
            for descriptor in ends:
                if inode(descriptor) == ours:
                    os.close(descriptor)

    def close(self) -> None:
        line, self._line = self._line, None
        try:
            if line:
                line.close()
        except OSError:
            pass


def notify(
    address: str, message: dict[str, Any], patience: float
) -> tuple[dict[str, Any], list[int]]:
    """The supervisor's reply and the descriptors in it, if they come in time."""
    with suppress(OSError), _new_socket() as line:
        line.connect(f"\0{address}")
        line.send(json.dumps(message).encode(), _FLAGS)
        if patience:
            line.settimeout(patience)
            data, passed, _, _ = socket.recv_fds(line, 2**16, 2)
            return json.loads(data or b"{}"), passed
    return {}, []


def send_secrets(address: str, values: Sequence[str], patterns: Sequence[re.Pattern[str]]) -> bool:
    """On a connection of their own, which no backlog of statuses can fill."""
    sources = [(each.pattern, each.flags) for each in patterns]
    try:
        with _new_socket() as line:
            line.connect(f"\0{address}")
            for start in range(0, max(len(values), 1), _SECRETS_AT_ONCE):
                some = [value[:4096] for value in values[start : start + _SECRETS_AT_ONCE]]
                message: status.Secrets = {"secrets": some, "patterns": [] if start else sources}
                line.send(json.dumps(message).encode(), _FLAGS)
    except OSError:
        return False
    return True

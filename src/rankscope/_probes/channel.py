"""The worker's end of its connection to the supervisor. Nothing here blocks, or touches a disk."""

import errno
import json
import os
import re
import socket
from collections.abc import Sequence

from rankscope._base import status
from rankscope._base.descriptors import move_aside

_FLAGS = socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL
_SECRETS_AT_ONCE = 16


def _new_socket() -> socket.socket:
    line = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    line = socket.socket(fileno=move_aside(line.detach()))
    line.setblocking(False)
    return line


class RankTaken(Exception):
    """Another process is already the worker of this rank."""


class Channel:
    def __init__(self, address: str, local_rank: int) -> None:
        self._address, self._name = f"\0{address}", f"\0{address}/{local_rank}"
        self._line: socket.socket | None = None
        # faulthandler writes a stack here when the supervisor asks, and needs no GIL for it.
        self._stack_reader, self.stack_writer = map(move_aside, os.pipe())
        os.set_blocking(self.stack_writer, False)
        try:
            self._connect()
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                os.close(self._stack_reader)
                os.close(self.stack_writer)
                raise RankTaken from None
            raise

    def _connect(self) -> socket.socket:
        line = _new_socket()
        try:
            line.bind(self._name)  # Only one process can hold the name.
            line.connect(self._address)
            with_stacks = _is_pipe(self._stack_reader)
            socket.send_fds(line, [b"{}"], [self._stack_reader] if with_stacks else [], _FLAGS)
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

    def has_request(self) -> bool:
        """Whether the supervisor has asked for detail since the last call."""
        try:
            return bool(self._line and self._line.recv(16, socket.MSG_DONTWAIT))
        except OSError:
            return False

    def close(self) -> None:
        line, self._line = self._line, None
        try:
            if line:
                line.close()
        except OSError:
            pass


def _is_pipe(descriptor: int) -> bool:
    try:
        return os.readlink(f"/proc/self/fd/{descriptor}").startswith("pipe:")
    except OSError:
        return False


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

"""The worker's end of its connection to the supervisor. Only `send_request` ever blocks."""

import errno
import os
import re
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress

from rankscope._base.system.descriptors import inode, move_aside
from rankscope._base.system.helpers import connect
from rankscope._base.system.spool import SpoolWriter
from rankscope._model import codec, messages
from rankscope._model.codec import replace
from rankscope._model.command import Order, Request, SupervisorReply
from rankscope._model.messages import (
    CensusRequest,
    DumpRequest,
    EarlyParts,
    Hello,
    ProfileRequest,
    Secrets,
    StackReply,
    StackRequest,
    Status,
)
from rankscope._model.parts import Part, Parts
from rankscope._probes.stack import current_frames

_FLAGS = socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL
_SECRETS_AT_ONCE, _SECRET_LENGTH = 16, 4096


def _new_socket() -> socket.socket:
    line = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    line = socket.socket(fileno=move_aside(line.detach()))
    line.setblocking(False)
    return line


class RankTaken(Exception):
    """Another process is already the worker of this rank."""


class Channel:
    def __init__(self, address: str, key: int) -> None:
        self._address, self._name = address, f"\0{address}/{key}"
        self._line: socket.socket | None = None
        self.on_request: Callable[[CensusRequest | ProfileRequest], None] = lambda request: None
        # faulthandler writes a stack here when the supervisor asks, and needs no GIL for it.
        self._stack_reader, self.stack_writer = map(move_aside, os.pipe())
        os.set_blocking(self.stack_writer, False)
        # The reading end stays open here too, so that a write can never raise SIGPIPE.
        self._stack_inode = inode(self._stack_reader)
        self.records = SpoolWriter()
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
            connect(line, self._address)
            readers = [self._stack_reader, self.records.descriptor]
            # The job may have closed these descriptors, and reused their numbers.
            are_ours = inode(self._stack_reader) == self._stack_inode and self.records.is_ours()
            wanted = readers[:1] if self._passed_records else readers
            hello = codec.to_json(Hello()).encode()
            socket.send_fds(line, [hello], wanted if are_ours else [], _FLAGS)
            self._passed_records = True
        except OSError:
            line.close()
            raise
        self._line = line
        return line

    def send(self, status: Status) -> None:
        while len(data := codec.to_json(status).encode()) > messages.MAX_BYTES:
            status = replace(status, parts=status.parts.without_largest())
        try:
            (self._line or self._connect()).send(data, _FLAGS)
        except BlockingIOError:
            pass  # The supervisor is busy. The next status replaces this one.
        except OSError:
            self.close()  # The connection is broken. The next call opens a new one.

    def send_part(self, part: Part) -> None:
        with suppress(OSError):  # The next status has it too.
            if line := self._line:
                line.send(codec.to_json(EarlyParts(Parts([part]))).encode(), _FLAGS)

    def receive(self) -> list[DumpRequest | Order]:
        """Return the messages since the last call, except the requests that it serves itself."""
        received: list[DumpRequest | Order] = []
        with suppress(OSError):
            while self._line and (data := self._line.recv(2**16, socket.MSG_DONTWAIT)):
                if isinstance(message := messages.for_worker(data), StackRequest):
                    self._line.send(codec.to_json(StackReply(current_frames())).encode(), _FLAGS)
                elif isinstance(message, CensusRequest | ProfileRequest):
                    self.on_request(message)
                else:
                    received.append(message)
        return received

    def release(self) -> None:
        self.close()
        self.records.close()
        for descriptor in (self._stack_reader, self.stack_writer):
            if inode(descriptor) == self._stack_inode:
                os.close(descriptor)

    def close(self) -> None:
        line, self._line = self._line, None
        try:
            if line:
                line.close()
        except OSError:
            pass


def send_request(
    address: str, request: Request, timeout: float
) -> tuple[SupervisorReply, list[int]]:
    """Return the reply and the descriptors sent with it. Both are empty if none comes in time."""
    with suppress(OSError), _new_socket() as line:
        connect(line, address)
        line.send(codec.to_json(request).encode(), _FLAGS)
        if timeout:
            line.settimeout(timeout)
            data, passed, _, _ = socket.recv_fds(line, 2**16, 2)
            return codec.from_json(SupervisorReply, data or b"{}"), passed
    return SupervisorReply(), []


def send_secrets(address: str, values: Sequence[str], patterns: Sequence[re.Pattern[str]]) -> bool:
    """Send them on a new connection, so that a backlog of statuses cannot block them."""
    sources = [(each.pattern, each.flags) for each in patterns]
    # A long secret is sent in pieces, and the supervisor masks each piece.
    pieces = [
        v[at : at + _SECRET_LENGTH] for v in values for at in range(0, len(v), _SECRET_LENGTH)
    ]
    try:
        with _new_socket() as line:
            connect(line, address)
            for start in range(0, max(len(pieces), 1), _SECRETS_AT_ONCE):
                some = pieces[start : start + _SECRETS_AT_ONCE]
                line.send(codec.to_json(Secrets(some, [] if start else sources)).encode(), _FLAGS)
    except OSError:
        return False
    return True

"""Starting helper processes that outlive the job, and connecting to the supervisor's socket."""

import errno
import os
import signal
import socket
import struct
import subprocess
import sys
from collections.abc import Sequence

_CREDENTIALS = struct.Struct("3i")  # The process id, user id and group id.


def listen() -> socket.socket:
    """Open the supervisor's socket. It is in Linux's abstract namespace, so it needs no disk."""
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    listener.bind(f"\0rankscope/{os.urandom(8).hex()}")
    listener.listen(1024)
    return listener


def peer_of(connection: socket.socket) -> tuple[int, int]:
    """Return the peer's process id and user id.

    An abstract socket has no permissions of its own.
    """
    given = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    pid, user, _ = _CREDENTIALS.unpack(given)
    return pid, user


def connect(connection: socket.socket, address: str) -> None:
    """Connect to the supervisor. Refuse if the listener is neither our user nor root."""
    connection.connect(f"\0{address}")
    if peer_of(connection)[1] not in (os.geteuid(), 0):
        raise PermissionError(errno.EACCES, "another user listens at the supervisor's address")


def is_listening(address: str) -> bool:
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK) as connection:
        try:
            connect(connection, address)
        except OSError as error:
            return error.errno == errno.EAGAIN
    return True


def address_of(listener: socket.socket) -> str:
    return os.fsdecode(listener.getsockname()[1:])


def start_helper(
    arguments: Sequence[str], descriptors: Sequence[int], keep_console: bool = False
) -> "subprocess.Popen[bytes]":
    """Start Python with all signals blocked, since a scheduler signals every process of a job."""
    console = None if keep_console else subprocess.DEVNULL
    # The child inherits the mask.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        return subprocess.Popen(
            [sys.executable, *arguments],
            stdin=subprocess.DEVNULL,
            stdout=console,
            stderr=console,
            pass_fds=descriptors,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path[1:]))},
            start_new_session=True,
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

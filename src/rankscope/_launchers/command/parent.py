"""The command's parent. It passes on signals and the exit status, and leaves all else to others."""

import ctypes
import errno
import json
import os
import resource
import select
import signal
import socket
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress

from rankscope._base.console import say
from rankscope._launchers.command.plan import DIED_OF_SIGTERM

_PR_SET_PDEATHSIG = 1
_SIGNALS = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}
_STOP_REQUESTS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
_SUSPENDING = (signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU)
# A scheduler that signals every process of a task reaches them all within this.
_BROADCAST_S = 0.05
_LAST_WAIT_S = 60.0


class Witness:
    """An idle process beside the command. A signal that it gets too was sent to them all.

    Passing such a signal on would deliver it twice, and a second Ctrl-C means more than the first.
    """

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._start()

    def _start(self) -> None:
        quiet = subprocess.DEVNULL
        with suppress(OSError):  # It inherits our mask, so signals stay pending in it.
            self._process = subprocess.Popen(
                ["cat"], stdin=subprocess.PIPE, stdout=quiet, stderr=quiet
            )

    def pending(self) -> set[int]:
        """The signals that it has got since the last call."""
        time.sleep(_BROADCAST_S)
        mask = 0
        with suppress(OSError, IndexError), open(f"/proc/{self.pid}/status", "rb") as file:
            mask = int(file.read().partition(b"ShdPnd:")[2].split()[0], 16)
        if mask:
            self.stop()
            self._start()
        return {number for number in _SIGNALS if mask >> (number - 1) & 1}

    @property
    def pid(self) -> int:
        return self._process.pid if self._process else 0

    def stop(self) -> None:
        if self._process:
            with self._process:
                self._process.kill()


def cannot_start(program: str, error: OSError) -> int:
    """Say why, and give the status that a shell would."""
    missing = error.errno == errno.ENOENT
    reason = "command not found" if missing and "/" not in program else error.strerror
    say(f"cannot run {program}: {reason}")
    return 127 if missing else 126


class Command:
    def __init__(
        self, arguments: Sequence[str], variables: Mapping[str, str], streams: Mapping[str, int]
    ) -> None:
        mask, prctl = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS), ctypes.CDLL(None).prctl
        on_child = signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If ignored, it hides the exit.

        def prepare() -> None:
            prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # The one signal that cannot be passed on.
            signal.signal(signal.SIGCHLD, on_child)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

        def start(*line: str) -> "subprocess.Popen[bytes]":
            return subprocess.Popen(
                line,
                env={**os.environ, **variables},
                stdout=streams.get("stdout"),
                stderr=streams.get("stderr"),
                close_fds=False,
                preexec_fn=prepare,
            )

        try:
            self._process = start(*arguments)
        except OSError as error:
            if error.errno != errno.ENOEXEC:
                raise
            self._process = start("/bin/sh", "-c", 'exec "$@"', "sh", *arguments)  # It has no `#!`.
        self.pid = self._process.pid
        self._witness = Witness()
        self._delivered: set[int] = set()

    def wait(self, link: socket.socket | None) -> int:
        while (code := self._collect()) is None:
            found = signal.sigwaitinfo(_SIGNALS)
            if found.si_signo == signal.SIGCHLD or found.si_pid == os.getpid():
                continue
            if found.si_signo in _stop_requests():
                _tell(link, {"signal": found.si_signo})
            self._pass_on(found.si_signo)
        self._witness.stop()
        _tell(link, {"exit": code})
        return code

    def _collect(self) -> int | None:
        """Orphans too, which come to a container's first process."""
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == self.pid:
                self._process.returncode = os.waitstatus_to_exitcode(ended[1])
                break
        return self._process.returncode

    def _pass_on(self, number: int) -> None:
        self._delivered |= self._witness.pending()
        with suppress(OSError):
            if number not in self._delivered or os.getpgid(self.pid) != os.getpgrp():
                os.kill(self.pid, number)
        self._delivered &= signal.sigpending() - {number}
        if number in _SUSPENDING:  # The shell waits for us to stop, if the command does.
            time.sleep(_BROADCAST_S)
            if os.waitid(os.P_PID, self.pid, os.WSTOPPED | os.WEXITED | os.WNOHANG | os.WNOWAIT):
                _raise(number)


def _stop_requests() -> list[signal.Signals]:
    """Without those that we were told to ignore, as by `nohup`."""
    return [each for each in _STOP_REQUESTS if signal.getsignal(each) != signal.SIG_IGN]


def _tell(link: socket.socket | None, message: dict[str, int]) -> None:
    with suppress(OSError):
        if link:
            link.send(json.dumps(message).encode(), socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)


def _raise(number: int) -> None:
    with suppress(OSError):
        signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    signal.pthread_sigmask(signal.SIG_BLOCK, [number])


def wait_for_supervisor(link: socket.socket, code: int) -> int:
    """While it shows the last lines and the verdict, unless we are told again to stop.

    Returns the command's exit code, as it would have been without us.
    """
    deadline = time.monotonic() + _LAST_WAIT_S
    while time.monotonic() < deadline and not signal.sigtimedwait(_stop_requests(), 0):
        if select.select([link], [], [], 0.1)[0]:
            with suppress(OSError):
                if link.recv(16) == DIED_OF_SIGTERM:
                    code = -signal.SIGTERM
                    continue
            break
    return code


def leave_as(code: int) -> int:
    """Die of the same signal, or else return the status to exit with."""
    if code < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # The command's dump is the one to keep.
        _raise(-code)
    return code if code >= 0 else 128 - code

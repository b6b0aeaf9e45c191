"""The parent process of `rankscope exec`. It only passes on signals and the exit status."""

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
from rankscope._model.command_parent import DIED_OF_SIGTERM, ParentEvent

_PR_SET_PDEATHSIG = 1
_SIGNALS = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}
_STOP_REQUESTS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
_SUSPENDING = (signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU)
# A scheduler that signals every process of a task reaches them all within this time.
_LATE_S = 0.25
_BROADCAST_S = 0.05
_LAST_WAIT_S = 60.0


class BroadcastDetector:
    """An idle process beside the command. If it gets a signal too, so did the command.

    Passing that signal on would deliver it twice, and many programs quit at a second Ctrl-C.
    """

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._start()

    def _start(self) -> None:
        quiet = subprocess.DEVNULL
        with suppress(OSError):  # It inherits our signal mask, so its signals stay pending.
            self._process = subprocess.Popen(
                ["cat"], stdin=subprocess.PIPE, stdout=quiet, stderr=quiet
            )

    def pending(self) -> set[int]:
        """Return the signals that the idle process has received since the last call."""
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
    """Print the reason, and return the exit status that a shell would."""
    missing = error.errno == errno.ENOENT
    reason = "command not found" if missing and "/" not in program else error.strerror
    say(f"cannot run {program}: {reason}")
    return 127 if missing else 126


class Command:
    def __init__(
        self, arguments: Sequence[str], variables: Mapping[str, str], streams: Mapping[str, int]
    ) -> None:
        mask, prctl = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS), ctypes.CDLL(None).prctl
        # While SIGCHLD is ignored, the kernel discards the exit status of a child.
        on_child = signal.signal(signal.SIGCHLD, signal.SIG_DFL)

        def prepare() -> None:
            prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # We cannot catch SIGKILL to pass it on.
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
            # It is a script with no `#!` line, which only a shell will run.
            self._process = start("/bin/sh", "-c", 'exec "$@"', "sh", *arguments)
        self.pid = self._process.pid
        self._broadcasts = BroadcastDetector()
        self._delivered: set[int] = set()

    def wait(self, link: socket.socket | None) -> int:
        was_told = False
        while (code := self._collect()) is None:
            found = signal.sigwaitinfo(_SIGNALS)
            if found.si_signo == signal.SIGCHLD or found.si_pid == os.getpid():
                continue
            if found.si_signo in _stop_requests():
                was_told = True
                _tell(link, ParentEvent("signal", found.si_signo))
            self._pass_on(found.si_signo)
        # Slurm signals a task's processes one by one, so the command may die before we hear of it.
        if -code in _stop_requests() and not was_told and signal.sigtimedwait({-code}, _LATE_S):
            _tell(link, ParentEvent("signal", -code))
        self._broadcasts.stop()
        _tell(link, ParentEvent("exit", code))
        return code

    def _collect(self) -> int | None:
        """Reap all children that have ended. In a container we may be pid 1, and get orphans."""
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == self.pid:
                self._process.returncode = os.waitstatus_to_exitcode(ended[1])
                break
        return self._process.returncode

    def _pass_on(self, number: int) -> None:
        self._delivered |= self._broadcasts.pending()
        with suppress(OSError):
            if number not in self._delivered or os.getpgid(self.pid) != os.getpgrp():
                os.kill(self.pid, number)
        self._delivered &= signal.sigpending() - {number}
        if number in _SUSPENDING:  # If the command was suspended, the shell expects us to be too.
            time.sleep(_BROADCAST_S)
            if os.waitid(os.P_PID, self.pid, os.WSTOPPED | os.WEXITED | os.WNOHANG | os.WNOWAIT):
                _raise(number)


def _stop_requests() -> list[signal.Signals]:
    """Return the signals that ask us to stop, except ignored ones, as under `nohup`."""
    return [each for each in _STOP_REQUESTS if signal.getsignal(each) != signal.SIG_IGN]


def _tell(link: socket.socket | None, event: ParentEvent) -> None:
    with suppress(OSError):
        if link:
            link.send(json.dumps(event).encode(), socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)


def _raise(number: int) -> None:
    with suppress(OSError):
        signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    signal.pthread_sigmask(signal.SIG_BLOCK, [number])


def wait_for_supervisor(link: socket.socket, code: int) -> int:
    """Wait for the supervisor to print the last lines and the verdict, or for a signal to stop.

    Returns the command's exit code, as it would have been without rankscope.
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
    """Die of the signal that killed the command, or else return the status to exit with."""
    if code < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Do not overwrite the command's core.
        _raise(-code)
    return code if code >= 0 else 128 - code

"""Making a process the observed worker of its rank."""

import errno
import faulthandler
import os
import sys
from collections.abc import Callable
from types import TracebackType
from typing import Any

from rankscope._base import identity, patching, status
from rankscope._base.errors import Guard
from rankscope._base.settings import hang_timeout
from rankscope._base.state import process
from rankscope._probes.activity import Calls, Imports
from rankscope._probes.channel import Channel, RankTaken, send_secrets
from rankscope._probes.collectives import FlightRecorder
from rankscope._probes.cuda_graphs import CudaGraphs
from rankscope._probes.errors import Errors
from rankscope._probes.monitor import Monitor
from rankscope._probes.p2p import PointToPoint
from rankscope._probes.stack import MainStack
from rankscope._probes.steps import Steps
from rankscope._probes.usage import Usage
from rankscope._probes.waits import Waits
from rankscope._telemetry import runtime


class _SecretSender:
    """The supervisor masks this process's output, so it must know what this process knows."""

    def __init__(self, address: str) -> None:
        self._address = address
        self._sent: set[Any] = set()
        process.on_secrets.append(self.send)
        process.on_change.append(self.send)

    def send(self) -> None:
        values = list(process.secrets - self._sent)
        patterns = [each for each in runtime.options().secret_patterns if each not in self._sent]
        if (values or patterns) and send_secrets(self._address, values, patterns):
            self._sent.update(values, patterns)


class Worker:
    def __init__(self, channel: Channel, local_rank: int, secrets: _SecretSender) -> None:
        self._pid = os.getpid()
        self._channel, self._secrets = channel, secrets
        identity.become("worker")
        runtime.start_for_job()

        graphs, calls = CudaGraphs(), Calls()
        recorder = FlightRecorder(graphs.is_capturing)
        steps = Steps(recorder.note_step)
        waits = Waits(recorder, steps, calls.seconds)
        self._errors = Errors(steps.progress, lambda: steps.callers, lambda: self._monitor.moves)
        probes = [
            *(steps, recorder, PointToPoint(), graphs, calls, Imports()),
            *(waits, MainStack(), self._errors, Usage()),
        ]
        self._monitor: Monitor = Monitor(
            probes, self._send, local_rank, hang_timeout(), waits.is_waiting, waits.is_early
        )
        self._monitor.start()

        self._print_exception = sys.excepthook
        sys.excepthook = self._on_uncaught
        process.on_exit.append(self._on_exit)
        os.register_at_fork(after_in_child=channel.close)
        if sys.__stderr__ and not faulthandler.is_enabled():
            faulthandler.enable(2)
        if status.STACK_SIGNAL:
            faulthandler.register(status.STACK_SIGNAL, channel.stack_writer, all_threads=False)

    def _send(self, message: status.Status) -> None:
        self._secrets.send()  # In case an earlier try failed.
        self._channel.send(message)
        if self._channel.has_request():
            self._monitor.request_detail()

    def _on_uncaught(
        self, kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        self.end(error)
        self._print_exception(kind, error, trace)

    def _on_exit(self, fatal_signal: int | None) -> None:
        if fatal_signal:
            self._monitor.report(failing=True)
        else:
            # Set by the interpreter, even if the script has replaced our hook with its own.
            self.end(getattr(sys, "last_value", None))

    def end(self, error: BaseException | None) -> None:
        if os.getpid() != self._pid:
            return
        with Guard("recording the end of the worker"):
            if error is not None:
                self._errors.note_uncaught(error)
            self._monitor.report(ending=True, failing=self._errors.ends_in_error())


def _fsync(fsync: Callable[[Any], None], file: Any) -> None:
    """Under torchrun the console may be a file, which can be synced. Our pipe cannot."""
    try:
        fsync(file)
    except OSError as error:
        descriptor = file if isinstance(file, int) else file.fileno()
        if error.errno != errno.EINVAL or descriptor not in (1, 2):
            raise


def start() -> Worker | None:
    """Make this process the rank's worker, unless another process already is."""
    with Guard("observing this worker"):
        if assigned := identity.assignment():
            secrets = _SecretSender(assigned.address)
            runtime.watch_for_secrets()
            for name in ("fsync", "fdatasync"):
                patching.wrap_builtin(os, name, _fsync)
            try:
                channel = Channel(assigned.address, assigned.local_rank)
            except RankTaken:
                return None
            return Worker(channel, assigned.local_rank, secrets)
    return None

"""Making a process the observed worker of its rank."""

import errno
import faulthandler
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from rankscope._base.errors import Guard
from rankscope._base.interpreter import patching
from rankscope._base.job import identity
from rankscope._base.settings import is_enabled
from rankscope._base.state import process
from rankscope._model import messages
from rankscope._model.codec import replace
from rankscope._model.command import Order
from rankscope._model.messages import DumpRequest, Status
from rankscope._model.parts import Part
from rankscope._probes import frameworks, performance
from rankscope._probes.activity import ImportProbe, ProfCallProbe, WorkProbe
from rankscope._probes.channel import Channel, RankTaken, send_secrets
from rankscope._probes.collectives import CollectivesProbe
from rankscope._probes.correctness.loss import LossProbe
from rankscope._probes.correctness.probes import Correctness
from rankscope._probes.cuda_graphs import CudaGraphProbe
from rankscope._probes.errors import ErrorsProbe
from rankscope._probes.gpu import GpuProbe
from rankscope._probes.log_records import LogSender
from rankscope._probes.membership import MembershipProbe
from rankscope._probes.monitor import Monitor
from rankscope._probes.p2p import TransfersProbe, TransferTensorsProbe
from rankscope._probes.probe import Probe
from rankscope._probes.requests import Requests
from rankscope._probes.stack import StackProbe
from rankscope._probes.timing import tracker
from rankscope._probes.timing.backward import BackwardHooks, OnBackward
from rankscope._probes.timing.probe import PhaseProbe
from rankscope._probes.timing.steps import StepProbe
from rankscope._probes.training.role import RoleProbe
from rankscope._probes.usage import UsageProbe
from rankscope._telemetry import runtime


class _SecretSender:
    """The supervisor masks this process's output, so it must know what this process knows."""

    def __init__(self) -> None:
        self.address = ""
        self._sent: set[Any] = set()

    def aim(self, address: str) -> None:
        if self.send not in process.on_secrets:
            process.on_secrets.append(self.send)
            process.on_change.append(self.send)
        if address != self.address:
            self.address, self._sent = address, set()

    def send(self) -> None:
        values = list(process.secrets - self._sent)
        patterns = [each for each in runtime.options().secret_patterns if each not in self._sent]
        if (values or patterns) and send_secrets(self.address, values, patterns):
            self._sent.update(values, patterns)


class Worker:
    """A process has one, as its hooks last. A fork that is a rank attaches what it inherited."""

    def __init__(self) -> None:
        self._pid, self._has_ended = 0, False
        self._channel: Channel | None = None
        self._on_order: Callable[[Order], None] = lambda order: None
        self._probes = self._make_probes()
        self._monitor = Monitor((), self._send)
        self._records = LogSender() if is_enabled("logging") else None
        patching.wrap_builtin(sys, "excepthook", self._on_uncaught)
        os.register_at_fork(after_in_child=lambda: self._channel.close() if self._channel else None)
        if sys.__stderr__ and not faulthandler.is_enabled():
            faulthandler.enable(2)

    def _make_probes(self) -> list[Probe]:
        graphs, calls = CudaGraphProbe(), ProfCallProbe()
        self._recorder = recorder = CollectivesProbe()
        steps = StepProbe(graphs)
        self._errors = ErrorsProbe(steps, lambda: self._monitor.moves, self.end)
        self._phases = PhaseProbe(
            steps, calls.seconds, lambda: recorder.on_device, is_enabled(PhaseProbe.name)
        )
        probes = [graphs, calls, ImportProbe(), WorkProbe(), self._errors, self._phases]
        probes += [MembershipProbe(), RoleProbe()]
        on_backward: OnBackward = self._phases.on_backward
        if is_enabled(StepProbe.name):
            steps.hook()
            probes.append(steps)
            if is_enabled(steps.checkpoints.name):
                steps.checkpoints.hook()
                probes.append(steps.checkpoints)
        if is_enabled(CollectivesProbe.name):
            recorder.turn_on()
            probes.append(recorder)
        loss = None
        if is_enabled(LossProbe.name):
            probes.append(loss := LossProbe(steps.progress, self._phases.note_tensors))
            on_backward = loss.on_backward
        correctness = Correctness(steps, loss, on_backward)
        probes += correctness.probes
        has_transfers: Callable[[], int] = int
        if is_enabled(TransfersProbe.name):
            probes.append(transfers := TransfersProbe(steps.progress))
            probes.append(TransferTensorsProbe(transfers, self._send_now))
            self._phases.upstream, has_transfers = lambda: transfers.upstream, transfers.progress
        if loss or is_enabled(PhaseProbe.name):
            BackwardHooks(
                steps, correctness.on_backward, is_enabled(PhaseProbe.name), has_transfers
            )
        probes += performance.probes(self._phases)
        self._requests = Requests(steps, self._phases, self._errors)
        probes += self._requests.probes
        optional = (StackProbe, UsageProbe, GpuProbe)
        return probes + [kind() for kind in optional if is_enabled(kind.name)]

    def attach(self, channel: Channel, on_order: Callable[[Order], None] | None) -> None:
        earlier, self._channel, self._pid = self._channel, channel, os.getpid()
        self._on_order, self._has_ended = on_order or self._on_order, False
        self._errors.forget()
        channel.on_request = self._requests.serve
        if self._records:
            self._records.channel = channel
        self._phases.attach()
        is_waiting, interval = self._recorder.is_waiting, self._phases.sample_interval
        self._monitor = Monitor(self._probes, self._send, is_waiting, interval)
        self._monitor.start()
        process.on_exit.append(self._on_exit)
        if messages.STACK_SIGNAL and process.training_thread is None:  # It dumps the main thread.
            faulthandler.register(messages.STACK_SIGNAL, channel.stack_writer, all_threads=False)
        if earlier:
            earlier.release()

    def detach(self) -> None:
        self._monitor.stop()
        tracker.current.stop()
        self._pid = 0
        if self._records:
            self._records.channel = None
        if self._channel:
            self._channel.close()

    def exit_status(self) -> int | None:
        """As far as the process can tell. `raise SystemExit(3)` passes for 0."""
        if process.exit_status is not None or not self._has_ended:
            return process.exit_status
        return self._errors.exit_status or 0

    @property
    def has_named_status(self) -> bool:
        """Whether it has called `sys.exit`, or raised an error that nothing caught."""
        return self._errors.exit_status is not None

    def _send(self, message: Status) -> None:
        if not self._channel or self._pid != os.getpid():
            return
        _secret_sender.send()  # In case an earlier try failed.
        self._channel.send(replace(message, exit_status=self.exit_status()))
        for each in self._channel.receive():
            if isinstance(each, DumpRequest):
                self._monitor.request_dump()
            else:
                self._on_order(each)

    def _send_now(self, part: Part) -> None:
        if self._channel and self._pid == os.getpid():
            self._channel.send_part(part)

    def _on_uncaught(
        self, show: Callable[..., None], kind: type, error: BaseException, trace: object
    ) -> None:
        self.end(error)
        show(kind, error, trace)

    def _on_exit(self, fatal_signal: int | None) -> None:
        if fatal_signal:
            process.exit_status = -fatal_signal
            self._monitor.report(failing=True)
        else:
            # Set by the interpreter, even if the script has replaced our hook with its own.
            self.end(getattr(sys, "last_value", None))

    def end(self, error: BaseException | None) -> None:
        if os.getpid() != self._pid:
            return
        with Guard("recording the end of the worker"):
            self._has_ended = True
            if error is not None:
                self._errors.note_uncaught(error)
            self._monitor.report(ending=True, failing=self._errors.ends_in_error())


current: Worker | None = None
"""This process's worker, once `attach` has been called."""
_secret_sender = _SecretSender()


def _fsync(fsync: Callable[[Any], None], file: Any) -> None:
    """Under torchrun the console may be a file, which can be synced. Our pipe cannot."""
    try:
        fsync(file)
    except OSError as error:
        descriptor = file if isinstance(file, int) else file.fileno()
        if error.errno != errno.EINVAL or descriptor not in (1, 2):
            raise


def prepare(address: str) -> None:
    """What any process needs whose output goes to this supervisor, be it a rank or not."""
    _secret_sender.aim(address)
    runtime.watch_for_secrets()
    for name in ("fsync", "fdatasync"):
        patching.wrap_builtin(os, name, _fsync)
    frameworks.observe()


def attach(address: str, key: int, on_order: Callable[[Order], None] | None = None) -> Worker:
    global current
    channel = Channel(address, key)
    current = current or Worker()
    current.attach(channel, on_order)
    return current


def start() -> Worker | None:
    """Make this process the worker that its launcher named, unless another process already is."""
    with Guard("observing this worker"), suppress(RankTaken):
        if (assigned := identity.assignment()) and assigned.local_rank is not None:
            prepare(assigned.address)
            worker = attach(assigned.address, assigned.local_rank)
            identity.become("worker")
            runtime.start_for_job()
            return worker
    return None

"""One worker, as its agent sees it."""

import os
import re
import signal
import time
from collections.abc import Sequence
from typing import NamedTuple

import psutil

from rankscope._base import names
from rankscope._base.records import Attributes, SpanRef
from rankscope._diagnosis.exits import Ending, Exit, communication_ending
from rankscope._diagnosis.hangs import RankState, looks_waiting
from rankscope._diagnosis.stragglers import Pace
from rankscope._launchers.torchrun import exchange
from rankscope._launchers.torchrun.agent.output import LastWords

_UNRESPONSIVE_S = 3 * exchange.PULSE_S
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
_ERROR_LINE = re.compile(r"^(?:\[\w+\]: ?)*([A-Za-z_][\w.]*)(?:: (.*))?$", re.MULTILINE)
_INDENTED = re.compile(r"(?:\[\w+\]: ?)*  ")


class Teardown(NamedTuple):
    """The launcher's stopping of its workers."""

    began: float
    """By the wall clock, like the times that workers report."""
    cancelled: bool
    overran: bool = False
    """It took so long that the launcher resorted to SIGKILL."""
    out_of_memory: bool = False
    signal: int = signal.SIGTERM


class WorkerView:
    def __init__(self, rank: int, local_rank: int, host: str, path: str, span: SpanRef) -> None:
        self.rank, self.local_rank, self.host = rank, local_rank, host
        self.path, self.span = path, span
        self.last_words = LastWords()
        self.pulse: exchange.Pulse | None = None
        self.end: exchange.End | None = None
        self.process: psutil.Process | None = None
        self.running = True
        self.alive_at_teardown = self.killed_by_us = False
        self.heard_at = self.moved_at = time.monotonic()
        self._seen_alive = time.time()
        self._stack_requested = False

    def attach(self, pid: int) -> None:
        try:
            self.process = psutil.Process(pid)
        except psutil.Error:
            self.running = False

    def look(self) -> None:
        fields, now = exchange.read(self.path + exchange.PULSE_SUFFIX), time.monotonic()
        before, pulse = self.pulse, exchange.Pulse(*fields) if fields else self.pulse
        if pulse and (before is None or pulse[:2] != before[:2]):
            self.pulse, self.heard_at, self._stack_requested = pulse, now, False
            self._seen_alive = time.time()
            if not before or (pulse.activity, pulse.modules) != (before.activity, before.modules):
                self.moved_at = now
        elif self.running and self.process:
            self.running = _status(self.process) not in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)
            if self.running:
                self._seen_alive = time.time()
        if now - self.heard_at > exchange.PULSE_S or not self.running or self.end:
            self._read_end()

    def _read_end(self) -> None:
        fields = exchange.read(self.path + exchange.END_SUFFIX)
        self.end = exchange.End(*fields) if fields else None

    @property
    def has_begun(self) -> bool:
        """Whether it has shown itself to be a job whose progress can be seen."""
        pulse = self.pulse
        return bool(pulse and (pulse.activity or looks_waiting(exchange.render(pulse.frames))))

    def pace(self) -> Pace | None:
        pulse = self.pulse
        if not (pulse and pulse.shares and self.running):
            return None
        return Pace(self.rank, self.host, pulse.shares, pulse.step_s, pulse.functions)

    def state(self, may_signal: bool) -> RankState:
        pulse = self.pulse
        if pulse is None or not self.running:
            return RankState(self.rank, self.host, "running" if self.running else "exited")
        condition, frames = "running", pulse.frames
        if time.monotonic() - self.heard_at > _UNRESPONSIVE_S:
            condition, frames = self._unresponsive(pulse, may_signal)
        number = max((pulse.reached or {}).values(), default=None)
        return RankState(
            self.rank,
            self.host,
            condition,
            pulse.steps,
            pulse.waiting if condition == "running" else False,
            pulse.reached,
            pulse.collective or ("" if number is None else f"collective #{number}"),
            pulse.usual,
            exchange.render(frames),
            exchange.locate(frames),
        )

    def _unresponsive(
        self, pulse: exchange.Pulse, may_signal: bool
    ) -> tuple[str, Sequence[exchange.Frame]]:
        process = self._python_process()
        if process is None:  # A shell script has gone on to its next command.
            return "exited", ()
        if _status(process) in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
            return "stopped", pulse.frames
        path = self.path + exchange.STACK_SUFFIX
        try:
            if self._stack_requested:
                with open(path, errors="replace") as file:
                    return "unresponsive", exchange.frames_in_dump(file.read())
            if may_signal and exchange.STACK_SIGNAL and _catches(process, exchange.STACK_SIGNAL):
                os.truncate(path, 0)
                process.send_signal(exchange.STACK_SIGNAL)
                self._stack_requested = True
        except (OSError, psutil.Error):
            pass
        return "unresponsive", pulse.frames

    def _python_process(self) -> psutil.Process | None:
        """The process that writes the pulse: the worker, or under a shell script its descendant."""
        if self.pulse is None or self.process is None:
            return None
        if self.pulse.pid == self.process.pid:
            return self.process
        try:
            descendants = self.process.children(recursive=True)
        except psutil.Error:
            return None
        return next((each for each in descendants if each.pid == self.pulse.pid), None)

    def end_overdue_flush(self) -> None:
        """Our flush on SIGTERM needs the GIL. Without us the worker would be dead by now."""
        if self.pulse and self.pulse.flushes_on_sigterm and not self.killed_by_us:
            try:
                if process := self._python_process():
                    self.killed_by_us = True
                    process.kill()
            except psutil.Error:
                pass

    def exit(self, code: int | None, teardown: Teardown) -> tuple[Exit, Attributes]:
        """How it ended, and the longer evidence that goes with that."""
        if fields := exchange.read(self.path + exchange.PULSE_SUFFIX):
            self.pulse = exchange.Pulse(*fields)
        self._read_end()
        self.running = False
        end = self.end or self._end_from_output(code)
        if end and end.time > teardown.began and self.alive_at_teardown:
            end = None  # It was its answer to being stopped.
        elif end and code == 0:
            end = exchange.End(end.time)  # Whatever was raised, something dealt with it.
        crash = self.last_words.last_starting_with("Fatal Python error") if code else ""
        found = Exit(
            self.rank, self.host, self._ending(code, end, teardown), code, self._seen_alive
        )
        if end:
            found = found._replace(time=end.time)
        if end and end.error_type:
            found = found._replace(
                error_type=end.error_type, message=end.message, location=end.location
            )
        elif found.ending != "stopped" and found.cause == "signal":
            starved = teardown.out_of_memory and code == -signal.SIGKILL
            where = exchange.locate(exchange.frames_in_dump(crash))
            found = found._replace(location=where, out_of_memory=starved)
        evidence = {
            names.LOCAL_RANK: self.local_rank,
            names.PID: self.process.pid if self.process else None,
            names.STACKTRACE: (end.traceback if end else "") or crash,
            names.OUTPUT: self.last_words.text(),
            names.MEMORY: self.pulse.memory if self.pulse else None,
        }
        return found, {key: value for key, value in evidence.items() if value not in (None, "")}

    def _end_from_output(self, code: int | None) -> exchange.End | None:
        """For a worker that rankscope could not start in: the traceback that it printed last."""
        printed = self.last_words.last_starting_with("Traceback (") if code == 1 else ""
        if self.pulse or not (errors := _ERROR_LINE.findall(printed)):
            return None
        frames = exchange.frames_in(printed)
        kind, message = errors[-1]
        return exchange.End(self._seen_alive, kind, message, exchange.locate(frames), printed)

    def _ending(self, code: int | None, end: exchange.End | None, teardown: Teardown) -> Ending:
        if end and end.error_type:
            if teardown.cancelled and end.error_type == "KeyboardInterrupt":
                return "stopped"
            return _blames_peer(f"{end.traceback}\n{end.message}") or "failed"
        forced = code == -signal.SIGKILL and (teardown.overran or self.killed_by_us)
        obeyed = code is None or forced or -code in (teardown.signal, *_STOP_SIGNALS)
        exited = code is not None and code >= 0
        if self.alive_at_teardown and (obeyed or (exited and not end)):
            printed = self.last_words.last_starting_with("Traceback (")
            return (_blames_peer(printed) or "finished") if end else "stopped"
        if teardown.cancelled and (obeyed or (exited and code)):  # A scheduler signals everyone.
            return "stopped"
        if code == -signal.SIGABRT:  # How NCCL's watchdog, and gloo's threads, give up.
            return _blames_peer(self.last_words.text()) or "failed"
        if code and exited:  # Frameworks catch an error, print it, and exit.
            return _blames_peer(self.last_words.last_starting_with("Traceback (")) or "failed"
        return "failed" if code else "finished"


def _blames_peer(text: str) -> Ending | None:
    """Each error of a chain counts, but not the paths and source lines between them."""
    errors = (line for line in text.split("\n") if not _INDENTED.match(line))
    return communication_ending("\n".join(errors))


def _status(process: psutil.Process) -> str:
    try:
        return process.status()
    except psutil.Error:
        return psutil.STATUS_DEAD


def _catches(process: psutil.Process, number: int) -> bool:
    """Without a handler in place, the signal would kill it."""
    with open(f"/proc/{process.pid}/status") as file:
        caught = next(line for line in file if line.startswith("SigCgt:"))
    return bool(int(caught.split()[1], 16) >> (number - 1) & 1)

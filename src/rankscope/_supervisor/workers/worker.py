"""One worker, as its supervisor sees it."""

import signal
import time
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from rankscope._base import names
from rankscope._base.interpreter import stacks
from rankscope._base.records import Attributes, SpanRef, take
from rankscope._base.system.threads import start_thread
from rankscope._diagnosis import errors
from rankscope._diagnosis.exits import ObservedEnd, classify
from rankscope._diagnosis.wait_graph import gave_up
from rankscope._model import messages
from rankscope._model.codec import replace
from rankscope._model.evidence import Condition, Rank
from rankscope._model.messages import DumpRequest, RankStack, Status
from rankscope._model.parts.collectives import Transfers
from rankscope._model.parts.errors import Errors
from rankscope._model.parts.loss import Loss
from rankscope._model.parts.memory import Inputs
from rankscope._model.parts.progress import LongTask, Role
from rankscope._model.parts.stack import Stack
from rankscope._model.parts.timing import Timing
from rankscope._supervisor.workers import py_spy
from rankscope._supervisor.workers.memory import MemoryHistory
from rankscope._supervisor.workers.processes import Processes
from rankscope._supervisor.workers.status_server import Inbox

_UNRESPONSIVE_S = 3 * messages.INTERVAL_S
_STALL_S = 2 * messages.INTERVAL_S
# After a wait has failed, its rank may make this many more calls as it cleans up.
_CLEAN_UP_CALLS = 3
_WARM_UP_STEPS = 3
_MEMORY_INTERVAL_S = 0.9
# The least that a long task must get done in a second: CPU seconds, and bytes written.
_LEAST_RATES = {"compiling": 0.1, "saving": 2**18}


class Teardown(NamedTuple):
    """How the launcher stopped its workers."""

    began: float
    """By the wall clock, like the times that workers report."""
    cancelled: bool = False
    overran: bool = False
    """It took so long that the launcher resorted to SIGKILL."""
    out_of_memory: bool = False
    signal: int = signal.SIGTERM
    shortages: tuple[str, ...] = ()


class _Stall(NamedTuple):
    """How the worker stood in its longest recent stall, and its count of moves then."""

    rank: Rank
    moves: int


@dataclass
class _Fetched:
    """What has been taken from outside the worker, during its present stall."""

    stack: Stack | None = None
    native_stack: list[str] | None = field(default_factory=list)
    has_tried_native: bool = False


def _calls(rank: Rank) -> int | None:
    """How many collectives, sends and receives it has made. None without a dump."""
    if not rank.collectives.is_dumped:
        return None
    counts = part.counts if (part := rank.part(Transfers)) else ()
    transfers = sum(each.sent + each.received for each in counts)
    return transfers + sum(group.recent[-1].seq for group in rank.collectives.groups.values())


class WatchedWorker:
    def __init__(
        self,
        rank: int,
        local_rank: int,
        host: str,
        span: SpanRef,
        inbox: Inbox,
    ) -> None:
        self.rank, self.local_rank, self.host, self.span = rank, local_rank, host, span
        self.output, self.memory = inbox.output.recent, MemoryHistory()
        self.running = True
        self.alive_at_teardown = self.killed_by_us = False
        self.processes: Processes | None = None
        self._inbox = inbox
        self._status: Status | None = None
        self._reported = Rank(rank, host)
        """What its latest status says."""
        self._heard_at = self._moved_at = self._measured_at = 0.0
        self._trained_at, self._is_stopped = 0.0, False
        self._task: tuple[LongTask, float, float] | None = None
        """What it was last seen doing, when, and how much of that was done."""
        self._seen_alive = time.time()
        self._moves, self._longest_pause = 0, 0.0
        self._stall: _Stall | None = None
        self._stack_requested = False
        self._fetched = _Fetched()

    @property
    def inbox(self) -> Inbox:
        return self._inbox

    def attach(self, processes: Processes, now: float) -> None:
        self.processes = processes
        self._heard_at = self._moved_at = self._trained_at = now

    def idle_s(self, now: float) -> float:
        return now - self._moved_at

    def silence(self, now: float) -> float:
        return now - self._heard_at if self.running and self._inbox.pid else 0.0

    def look(self, now: float) -> None:
        news = take(self._inbox.statuses, 64)
        self._note_stop(now, has_spoken=bool(news))
        for each in news:
            self._receive(each, now)
        if not (self.running and self.processes):
            return
        self.running = (bool(news) and self._inbox.pid is not None) or self.processes.is_running()
        if self.running:
            self._seen_alive = time.time()
            self.processes.end_if_sigterm_waits(self._inbox.pid, self._status)
            if now - self._measured_at >= _MEMORY_INTERVAL_S and (used := self.processes.memory()):
                self._measured_at = now
                is_training = self._reported.steps >= _WARM_UP_STEPS or self._moves > 4
                self.memory.add(now, *used, is_training and now - self._moved_at < 30)
                self._follow_long_task(self.processes, now)

    def _note_stop(self, now: float, has_spoken: bool) -> None:
        """Once it runs again, the time for which a signal had stopped it is not idle time."""
        pid, processes, was_stopped = self._inbox.pid, self.processes, self._is_stopped
        is_silent = not has_spoken and now - self._heard_at > _UNRESPONSIVE_S
        self._is_stopped = bool(is_silent and pid and processes and processes.is_stopped(pid))
        if was_stopped and not self._is_stopped and pid:
            self._moved_at, self._heard_at = self._moved_at + now - self._heard_at, now

    def _follow_long_task(self, processes: Processes, now: float) -> None:
        """Compiling and saving make no call that a probe counts, but the kernel sees the work."""
        work, before, self._task = self._reported.part(LongTask), self._task, None
        if not work or self._reported.collectives.pending:
            return
        done = processes.cpu_s() if work.task == "compiling" else processes.bytes_written()
        self._task = (work, now, done)
        if before and before[0] == work:
            _, then, done_then = before
            if done - done_then >= _LEAST_RATES[work.task] * (now - then):
                self._moved_at, self._stall = now, None

    def _receive(self, new: Status, now: float) -> None:
        old, before = self._status, self._reported.steps
        if old and old.pid == new.pid and old.ended_at and not new.ended_at:
            return  # The monitor thread built this status before the worker sent its last one.
        self._status, self._heard_at = new, now
        failed = new.failed_probes | new.parts.invalid
        self._reported = Rank(
            self.rank, self.host, has_begun=new.has_begun, parts=new.parts, failed_probes=failed
        )
        if named := new.parts.get(Role):
            self._reported.role = named.role
        if not old or old.moves != new.moves:
            self._trained_at = now
        self._stack_requested, self._fetched.stack = False, None
        if old and (old.pid, old.progress) == (new.pid, new.progress):
            return
        steps = self._reported.steps
        if before < _WARM_UP_STEPS <= steps or not self._moves:  # Pauses at start-up do not count.
            self._longest_pause = 0.0
        else:
            self._longest_pause = max(self._longest_pause, round(now - self._moved_at, 1))
        self._moves += new.has_begun
        self._moved_at, self._fetched = now, _Fetched()
        if steps > before or not steps:
            self.output.forget_survived(2 * _STALL_S)
        if (stall := self._stall) and (
            steps > stall.rank.steps + 1 or self._moves > stall.moves + 8
        ):
            self._stall = None  # It has recovered.

    def _condition(self, now: float) -> Condition:
        if not self.running:
            return "exited"
        if self._status is None or self._inbox.pid is None or self._status.blind:
            return "unobserved"
        if now - self._heard_at <= _UNRESPONSIVE_S:
            return "running"
        return "stopped" if self._is_stopped else "unresponsive"

    def evidence(self, now: float) -> Rank:
        current = self._current(now)
        if not self.running or gave_up(current):
            return self._as_it_stood(current)
        if current.idle_s >= max(_STALL_S, self._stall.rank.idle_s if self._stall else 0):
            self._stall = _Stall(current, self._moves)
        return current

    def _current(self, now: float) -> Rank:
        reported, idle = self._reported, now - self._moved_at
        # Tracebacks are large, and reach the journal with the worker's exit.
        short = [replace(error, traceback="") for error in reported.errors]
        return replace(
            reported,
            condition=self._condition(now),
            idle_s=round(idle, 2),
            parts=reported.parts.updated(self._fetched.stack, Errors(short) if short else None),
            moves=self._moves,
            longest_pause_s=self._longest_pause,
            untrained_s=round(now - self._trained_at, 1),
            printed=self.output.matches() if idle >= _STALL_S or not self.running else {},
            native_stack=self._fetched.native_stack,
        )

    def _as_it_stood(self, current: Rank) -> Rank:
        """A wait that times out looks like progress. So use the stall that led to it, if any."""
        if self._stall is None or (
            current.condition == "exited" and not self._ended_badly(current)
        ):
            return current
        stall, moves = self._stall
        calls, before = _calls(current), _calls(stall)
        if calls is None or before is None:
            if self._moves > moves + 2:
                return current
            if calls is not None:  # Its recorder was dumped only as it failed.
                parts = current.parts.updated(stall.stack)
                return replace(current, condition=stall.condition, idle_s=stall.idle_s, parts=parts)
        elif calls > before + _CLEAN_UP_CALLS:
            return current
        later = (current.part(kind) for kind in (Errors, Loss, Timing, Inputs))
        printed = current.printed or stall.printed
        return replace(stall, parts=stall.parts.updated(*later), printed=printed)

    def _ended_badly(self, current: Rank) -> bool:
        return not (self._status and self._status.ended_at) or gave_up(current)

    def _is_waiting(self) -> bool:
        return self._reported.collectives.pending or bool(self._reported.stack.waits_in)

    def request_dump_if_waiting(self) -> None:
        if self._is_waiting():
            self._request_dump()

    def _request_dump(self) -> None:
        if not self._reported.collectives.is_dumped:
            self._inbox.tell(DumpRequest())

    def investigate(self, now: float) -> None:
        """It has been idle for the hang timeout. Get what is too costly to take from it earlier."""
        pid, processes, fetched = self._inbox.pid, self.processes, self._fetched
        if pid is None or processes is None:
            return
        self.fetch_stack_if_frozen(now)
        condition = self._condition(now)
        is_stuck = condition == "unresponsive" or (
            condition == "running" and not self._is_waiting()
        )

        def fetch_native_stack() -> None:
            fetched.native_stack = py_spy.native_stack(pid)

        if is_stuck and not fetched.has_tried_native:
            self._request_dump()
            fetched.has_tried_native, fetched.native_stack = True, None
            start_thread("py-spy", fetch_native_stack)

    def fetch_stack_if_frozen(self, now: float) -> None:
        if self._condition(now) == "unresponsive":
            self._fetch_stack()

    def _fetch_stack(self) -> None:
        """One call sends the signal, and a later one reads what it made the worker write."""
        pid, processes = self._inbox.pid, self.processes
        if not (pid and processes and messages.STACK_SIGNAL) or self._fetched.stack:
            return
        dump = self._inbox.read_stack()
        if not self._stack_requested:
            self._stack_requested = processes.signal_if_caught(pid, messages.STACK_SIGNAL)
        elif frames := stacks.frames_in_dump(dump):
            shown, place = stacks.render(frames), stacks.describe_place(frames)
            self._fetched.stack = Stack(shown, place)

    def ask_for_stack(self) -> None:
        self._inbox.request_frames()

    def stack(self, now: float, is_last_call: bool) -> RankStack | None:
        """The answer to `ask_for_stack`, or None while it is worth waiting for.

        A signal can cut a system call short, so only a worker that cannot answer is sent one.
        """
        frames, is_connected = self._inbox.frames, self._inbox.pid is not None
        condition: Condition | Literal["unanswered"] = (
            "running" if frames is not None else self._condition(now)
        )
        if condition == "unresponsive":
            self._fetch_stack()
            frames = self._fetched.stack.frames if self._fetched.stack else None
        if frames is None and is_connected and condition not in ("stopped", "exited"):
            if not is_last_call:
                return None
            condition = condition if condition == "unresponsive" else "unanswered"
        idle_s = self.idle_s(now) if self._reported.has_begun else 0
        step = self._reported.step_number(self._reported.steps)
        return RankStack(self.rank, self._inbox.pid, condition, frames or [], step, idle_s)

    def kill(self) -> None:
        if self.processes and self.running and not self.killed_by_us:
            self.killed_by_us = self.alive_at_teardown = True
            self.processes.kill()

    def conclude(self, code: int | None, teardown: Teardown, now: float) -> tuple[Rank, Attributes]:
        """The last evidence, and the longer texts that go with it."""
        self.running = False
        self.look(now)
        code = self.processes.true_exit_code(code) if self.processes else code
        ended_at = self._status.ended_at if self._status else None
        if ended_at and ended_at > teardown.began and self.alive_at_teardown:
            ended_at = None
        current = self._current(now)
        parts = current.parts.updated(self.memory.at_the_end(), *self._inbox.early)
        told = errors.fatal_error(self._reported)
        if (
            self._status is None
            and code == 1
            and (printed := self.output.printed_error(self._seen_alive))
        ):
            told, parts = printed, parts.updated(Errors([replace(printed, traceback="")]))
        if code is None and not self.alive_at_teardown:
            code = self.output.crash_code()
        crash = self.output.crash if code else ""
        seen = ObservedEnd(
            code,
            self._seen_alive,
            ended_at,
            self.alive_at_teardown,
            teardown.signal,
            teardown.cancelled,
            teardown.overran or self.killed_by_us,
            teardown.out_of_memory,
            stacks.locate(stacks.frames_in_dump(crash)),
        )
        rank = replace(current, parts=parts)
        ended = classify(rank, seen)
        if ended.ending == "failed" and ended.cause == "exit":
            ended = replace(ended, last_words=self.output.last_words(ended.time))
        if ended.ending != "finished":
            condition: Condition = "running" if self._status else "unobserved"
            stood = self._as_it_stood(replace(rank, condition=condition, exit=ended))
            rank = replace(stood, parts=parts.updated(*stood.parts))
        rank = replace(rank, exit=ended, shortages=list(teardown.shortages))
        rank.cancelled_by = int(teardown.signal) if teardown.cancelled else None
        has_error = ended.error_type or (ended.ending == "finished" and told and told.interrupted)
        traceback = (told and told.traceback) or self.output.traceback
        texts = {
            names.LOCAL_RANK: self.local_rank,
            names.PID: self.processes.pid if self.processes else None,
            names.STACKTRACE: (traceback if has_error else "") or crash,
            names.OUTPUT: self.output.text(),
            names.MEMORY: self.memory.peak or None,
        }
        return rank, {key: value for key, value in texts.items() if value not in (None, "")}

"""One worker, as its supervisor sees it."""

import signal
import time
from typing import Any, NamedTuple

from rankscope._base import names, status
from rankscope._base.interpreter import stacks
from rankscope._base.records import Attributes, SpanRef, take
from rankscope._base.system.threads import start_thread
from rankscope._diagnosis import errors
from rankscope._diagnosis.evidence import Condition, Rank
from rankscope._diagnosis.exits import Departure, classify
from rankscope._diagnosis.wait_graph import gave_up
from rankscope._supervisor.workers import py_spy
from rankscope._supervisor.workers.memory import MemoryHistory
from rankscope._supervisor.workers.processes import Processes
from rankscope._supervisor.workers.status_server import Inbox

_UNRESPONSIVE_S = 3 * status.INTERVAL_S
_STALL_S = 2 * status.INTERVAL_S
# After a wait has failed, its rank may make this many more calls as it cleans up.
_CLEAN_UP_CALLS = 3
_WARM_UP_STEPS = 3
_MEMORY_INTERVAL_S = 0.9
# The least that a long task must get done in a second: CPU seconds, and bytes written.
_LEAST_RATES = {"compiling": 0.1, "saving": 2**18}


class Teardown(NamedTuple):
    """The launcher's stopping of its workers."""

    began: float
    """By the wall clock, like the times that workers report."""
    cancelled: bool = False
    overran: bool = False
    """It took so long that the launcher resorted to SIGKILL."""
    out_of_memory: bool = False
    signal: int = signal.SIGTERM
    shortages: tuple[str, ...] = ()


def _calls(parts: dict[str, Any]) -> int | None:
    """How many collectives, sends and receives it has made, if it has said."""
    groups = (parts.get("collectives") or {}).get("groups")
    if groups is None:
        return None
    transfers = sum(
        sent + received for *_, sent, received in parts.get("p2p", {}).get("counts", ())
    )
    return transfers + sum(group["recent"][-1]["seq"] for group in groups.values())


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
        self._status: status.Status | None = None
        self._heard_at = self._moved_at = self._measured_at = 0.0
        self._trained_at, self._is_stopped = 0.0, False
        self._task: tuple[status.LongTask, float, float] | None = None
        """What it was last seen doing, when, and how much of that was done."""
        self._seen_alive = time.time()
        self._moves, self._longest_pause = 0, 0.0
        self._stall: tuple[Rank, int] | None = None
        self._stack_requested = False
        self._fetched: dict[str, Any] = {}
        """Parts that we got from outside, during this stall."""

    def attach(self, processes: Processes, now: float) -> None:
        self.processes = processes
        self._heard_at = self._moved_at = self._trained_at = now

    @property
    def _parts(self) -> dict[str, Any]:
        return self._status["parts"] if self._status else {}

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
                is_training = self._parts.get("steps", 0) >= _WARM_UP_STEPS or self._moves > 4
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
        task, before, self._task = self._parts.get("work"), self._task, None
        if not task or self._parts.get("collectives", {}).get("pending"):
            return
        done = processes.cpu_s() if task == "compiling" else processes.bytes_written()
        self._task = (task, now, done)
        if (
            before
            and before[0] == task
            and done - before[2] >= _LEAST_RATES[task] * (now - before[1])
        ):
            self._moved_at, self._stall = now, None

    def _receive(self, new: status.Status, now: float) -> None:
        old = self._status
        if old and old["pid"] == new["pid"] and old["ended_at"] and not new["ended_at"]:
            return  # Its monitor's thread had begun this one before the last was sent.
        self._status, self._heard_at = new, now
        if not old or old["moves"] != new["moves"]:
            self._trained_at = now
        self._stack_requested = False
        self._fetched.pop("stack", None)
        if old and (old["pid"], old["progress"]) == (new["pid"], new["progress"]):
            return
        steps, before = new["parts"].get("steps", 0), old["parts"].get("steps", 0) if old else 0
        if before < _WARM_UP_STEPS <= steps or not self._moves:  # Start-up has its own rhythm.
            self._longest_pause = 0.0
        else:
            self._longest_pause = max(self._longest_pause, round(now - self._moved_at, 1))
        self._moves += new["has_begun"]
        self._moved_at, self._fetched = now, {}
        if steps > before or not steps:
            self.output.forget_survived(2 * _STALL_S)
        if self._stall and (
            steps > self._stall[0].parts.get("steps", 0) + 1 or self._moves > self._stall[1] + 8
        ):
            self._stall = None

    def _condition(self, now: float) -> Condition:
        if not self.running:
            return "exited"
        if self._status is None or self._inbox.pid is None or self._status["blind"]:
            return "unobserved"
        if now - self._heard_at <= _UNRESPONSIVE_S:
            return "running"
        return "stopped" if self._is_stopped else "unresponsive"

    def evidence(self, now: float) -> Rank:
        current = self._current(now)
        if not self.running or gave_up(current):
            return self._as_it_stood(current)
        if current.idle_s >= max(_STALL_S, self._stall[0].idle_s if self._stall else 0):
            self._stall = (current, self._moves)
        return current

    def _current(self, now: float) -> Rank:
        parts: dict[str, Any] = (
            self._parts
            | self._fetched
            | {"moves": self._moves, "longest_pause_s": self._longest_pause}
            | {"untrained_s": round(now - self._trained_at, 1)}
        )
        if "errors" in parts:
            parts["errors"] = [
                {k: v for k, v in e.items() if k != "traceback"} for e in parts["errors"]
            ]
        idle = now - self._moved_at
        if (idle >= _STALL_S or not self.running) and (printed := self.output.matches()):
            parts["printed"] = printed
        if self._status and self._status["failed_probes"]:
            parts["failed_probes"] = self._status["failed_probes"]
        has_begun = bool(self._status and self._status["has_begun"])
        return Rank(self.rank, self.host, self._condition(now), round(idle, 2), has_begun, parts)

    def _as_it_stood(self, current: Rank) -> Rank:
        """A wait that fails stirs its worker, so go by the stall before that, if it led to this."""
        if self._stall is None or (
            current.condition == "exited" and not self._ended_badly(current)
        ):
            return current
        stall, moves = self._stall
        calls, before = _calls(current.parts), _calls(stall.parts)
        if calls is None or before is None:
            if self._moves > moves + 2:
                return current
            if calls is not None:  # Its recorder was read only as it failed.
                return stall._replace(parts=current.parts | {"stack": stall.stack})
        elif calls > before + _CLEAN_UP_CALLS:
            return current
        kept = ("errors", "printed", "loss", "phases")
        later = {key: current.parts[key] for key in kept if key in current.parts}
        return stall._replace(parts=stall.parts | later)

    def _ended_badly(self, current: Rank) -> bool:
        return not (self._status and self._status["ended_at"]) or gave_up(current)

    def request_detail_if_waiting(self) -> None:
        pending = self._parts.get("collectives", {}).get("pending")
        if pending or self._parts.get("stack", {}).get("waits_in"):
            self._request_detail()

    def _request_detail(self) -> None:
        if "groups" not in self._parts.get("collectives", {}):
            self._inbox.request_detail()

    def investigate(self, now: float) -> None:
        """It has been idle for the hang timeout. Get what is too costly to take from it earlier."""
        pid, processes, fetched = self._inbox.pid, self.processes, self._fetched
        if pid is None or processes is None:
            return
        self.fetch_stack_if_frozen(now)
        condition = self._condition(now)
        pending = self._parts.get("collectives", {}).get("pending")
        is_waiting = pending or self._parts.get("stack", {}).get("waits_in")
        is_stuck = condition == "unresponsive" or (condition == "running" and not is_waiting)
        if is_stuck and "native_stack" not in fetched:
            self._request_detail()
            fetched["native_stack"] = None
            start_thread("py-spy", lambda: fetched.update(native_stack=py_spy.native_stack(pid)))

    def fetch_stack_if_frozen(self, now: float) -> None:
        if self._condition(now) == "unresponsive":
            self._fetch_stack()

    def _fetch_stack(self) -> None:
        """One call sends the signal, and a later one reads what it made the worker write."""
        pid, processes = self._inbox.pid, self.processes
        if not (pid and processes and status.STACK_SIGNAL) or "stack" in self._fetched:
            return
        dump = self._inbox.read_stack()
        if not self._stack_requested:
            self._stack_requested = processes.signal_if_caught(pid, status.STACK_SIGNAL)
        elif frames := stacks.frames_in_dump(dump):
            shown, place = stacks.render(frames), stacks.describe_place(frames)
            self._fetched["stack"] = {"frames": shown, "place": place, "waits_in": ""}

    def ask_for_stack(self) -> None:
        self._inbox.request_frames()

    def stack(self, now: float, is_last_call: bool) -> dict[str, Any] | None:
        """The answer to `ask_for_stack`, or None while it is worth waiting for.

        A signal can cut a system call short, so only a worker that cannot answer is sent one.
        """
        frames, is_connected = self._inbox.frames, self._inbox.pid is not None
        condition: str = "running" if frames is not None else self._condition(now)
        if condition == "unresponsive":
            self._fetch_stack()
            frames = self._fetched.get("stack", {}).get("frames")
        if frames is None and is_connected and condition not in ("stopped", "exited"):
            if not is_last_call:
                return None
            condition = condition if condition == "unresponsive" else "unanswered"
        return {
            "rank": self.rank,
            "pid": self._inbox.pid,
            "condition": condition,
            "frames": frames or [],
            "steps": self._parts.get("steps", 0),
            "idle_s": self.idle_s(now) if self._status and self._status["has_begun"] else 0,
        }

    def kill(self) -> None:
        if self.processes and self.running and not self.killed_by_us:
            self.killed_by_us = self.alive_at_teardown = True
            self.processes.kill()

    def conclude(self, code: int | None, teardown: Teardown, now: float) -> tuple[Rank, Attributes]:
        """The last evidence, and the longer texts that go with it."""
        self.running = False
        self.look(now)
        code = self.processes.true_exit_code(code) if self.processes else code
        ended_at = self._status["ended_at"] if self._status else None
        if ended_at and ended_at > teardown.began and self.alive_at_teardown:
            ended_at = None
        current = self._current(now)
        parts = current.parts | {"memory": self.memory.at_the_end()}
        parts |= {"shortages": list(teardown.shortages)} if teardown.shortages else {}
        told = errors.fatal_error(self._parts) or {}
        if (
            self._status is None
            and code == 1
            and (printed := self.output.printed_error(self._seen_alive))
        ):
            told, parts["errors"] = printed, [printed | {"traceback": ""}]
        if code is None and not self.alive_at_teardown:
            code = self.output.crash_code()
        crash = self.output.crash if code else ""
        seen = Departure(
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
        ended = classify(self.rank, self.host, seen, parts)
        if ended.ending == "failed" and ended.cause == "exit":
            ended = ended._replace(last_words=self.output.last_words(ended.time))
        rank = current._replace(parts=parts, exit=ended)
        if ended.ending != "finished":
            rank = rank._replace(condition="running" if self._status else "unobserved")
            stood = self._as_it_stood(rank)
            rank = stood._replace(parts=parts | stood.parts, exit=ended)
        has_error = ended.error_type or (ended.ending == "finished" and told.get("interrupted"))
        texts = {
            names.LOCAL_RANK: self.local_rank,
            names.PID: self.processes.pid if self.processes else None,
            names.STACKTRACE: (told.get("traceback", self.output.traceback) if has_error else "")
            or crash,
            names.OUTPUT: self.output.text(),
            names.MEMORY: self.memory.peak or None,
        }
        return rank, {key: value for key, value in texts.items() if value not in (None, "")}

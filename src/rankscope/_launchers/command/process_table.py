"""The processes that have registered with the supervisor, and how each of them ended."""

from collections.abc import Callable, Collection

from rankscope._base import names
from rankscope._launchers.command.exit_status import ExitStatusReader
from rankscope._launchers.command.ranks import TrackedProcess
from rankscope._model.command import Register, Stage
from rankscope._model.parts.errors import Errors
from rankscope._model.parts.progress import StepCount
from rankscope._supervisor.workers.processes import Processes
from rankscope._supervisor.workers.status_server import Inbox, StatusServer

# When a process is gone and has left no exit code, its parent gets this long to report one.
_PARENT_REPORT_S = 0.3
# A process that lives for this long after its connection closed has called `exec`.
_EXITING_S = 5.0


class ProcessTable:
    def __init__(
        self, server: StatusServer, open_process: Callable[[int], Processes] = Processes
    ) -> None:
        self.tracked: dict[int, TrackedProcess] = {}
        self.handles: dict[int, Processes] = {}
        self._server, self._open_process = server, open_process
        self._gone_at: dict[int, float] = {}
        self._status_files: dict[int, ExitStatusReader] = {}

    def all(self) -> list[TrackedProcess]:
        return list(self.tracked.values())

    def inbox(self, key: int) -> Inbox:
        return self._server.inbox(key)

    def has_stepped(self, process: TrackedProcess) -> bool:
        status = self.inbox(process.key).latest
        return bool(status and (steps := status.parts.get(StepCount)) and steps.count)

    def has_raised(self, process: TrackedProcess) -> bool:
        status = self.inbox(process.key).latest
        errors = status.parts.get(Errors) if status else None
        return bool(errors and any(each.how == "uncaught" for each in errors.errors))

    def register(self, request: Register, pid: int, rank_keys: Collection[int], now: float) -> None:
        """`rank_keys` are the ranks of the running attempt, which are kept even if they ended."""
        key, place = request.key, request.place
        ended = [each for each in self.all() if each.has_ended and each.key not in rank_keys]
        # A rank number or a pid comes up again when, for example, a script spawns its ranks twice.
        is_repeat = any(
            each.stage > Stage.STARTED and (each.place[:2] == place[:2] or each.key == key)
            for each in ended
        )
        for each in ended:
            if is_repeat or each.stage is Stage.STARTED:
                self.forget(each.key)
        process = self.tracked.setdefault(key, TrackedProcess(key))
        self.handles.setdefault(key, self._open_process(pid))
        if request.status_file:
            self._status_files[key] = ExitStatusReader(pid, request.status_file)
        if request.stage >= process.stage:
            process.stage, process.place, process.registered_at = request.stage, place, now
        process.is_left_over = False
        process.spawned = request.spawned or process.spawned
        process.master = request.master or process.master
        process.role = request.role
        if key not in rank_keys:  # Label its output with the likeliest rank in the meantime.
            rank = place.local_rank if place.rank is None and process.spawned else place.rank
            known = {names.RANK: rank, names.LOCAL_RANK: place.local_rank}
            self.inbox(key).output.attributes = {k: v for k, v in known.items() if v is not None}

    def forget(self, key: int) -> None:
        for table in (self.tracked, self.handles, self._gone_at, self._status_files):
            table.pop(key, None)
        self._server.forget(key)

    def note_exit(self, key: int, code: int | None) -> None:
        if (process := self.tracked.get(key)) and not process.has_ended:
            process.has_ended, process.code = True, self.handles[key].true_exit_code(code)

    def find_exits(self, now: float) -> bool:
        """Note the processes that have ended. Return whether an exit code is expected soon."""
        is_expected = False
        for key, process in self.tracked.items():
            inbox, handle = self.inbox(key), self.handles[key]
            handle.end_if_sigterm_waits(inbox.pid, inbox.latest)
            if process.has_ended or inbox.pid is not None:
                continue
            if handle.is_running():
                is_expected |= inbox.latest is not None and now - inbox.closed_at < _EXITING_S
            elif (code := self._exit_code(key)) is not None:
                self.note_exit(key, code)
            elif now - self._gone_at.setdefault(key, now) >= _PARENT_REPORT_S:
                self.note_exit(key, inbox.latest.exit_status if inbox.latest else None)
            else:
                is_expected = True
        return is_expected

    def _exit_code(self, key: int) -> int | None:
        code, file = self.handles[key].exit_code(), self._status_files.get(key)
        return file.read() if code is None and file else code

"""The worker's errors, wherever they went: uncaught, in a thread, handled, or still in flight."""

import dis
import logging
import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from types import CodeType, FrameType
from typing import Any

from rankscope._base import exceptions, frames, launch, names, patching, shortages, stacks
from rankscope._base.errors import Guard, describe, on_own_thread
from rankscope._base.records import ERROR
from rankscope._base.state import process
from rankscope._base.status import Error
from rankscope._instruments import eventlog
from rankscope._probes.probe import Moment, Probe

_MAX_CONTEXT = 4
_PROCESS_ENTRY = "/multiprocessing/process.py"
_GUARD = Guard("noting an error")


def _context(error: BaseException) -> list[tuple[str, str, str]]:
    chain: list[BaseException] = [error]
    while (earlier := chain[-1].__cause__ or chain[-1].__context__) and len(chain) < 32:
        chain.append(earlier)
    oldest_first = [each for each in chain[:0:-1] if isinstance(each, Exception)][:_MAX_CONTEXT]
    return [
        (type(each).__name__, exceptions.message(each, 1024), exceptions.location(each))
        for each in oldest_first
    ]


def _leaves_loop(code: CodeType, step_at: int, error_at: int, handler_at: int) -> bool:
    """Whether a loop holds both the step and the failed call, and not the code that caught it."""
    loops = (
        range(each.argval, each.offset + 1)
        for each in dis.get_instructions(code)
        if "JUMP" in each.opname and each.argval < each.offset
    )
    holding = [loop for loop in loops if step_at in loop and error_at in loop]
    return bool(holding) and not any(handler_at in loop for loop in holding)


def _interrupted(error: BaseException, callers: Mapping[CodeType, int]) -> bool:
    if not (catcher := error.__traceback__):
        return False
    if any(frame.f_code in callers for frame, _ in traceback.walk_tb(catcher.tb_next)):
        return True
    code = catcher.tb_frame.f_code
    step_at = callers.get(code)
    return step_at is not None and _leaves_loop(
        code, step_at, catcher.tb_lasti, catcher.tb_frame.f_lasti
    )


def _has_left_the_job(error: BaseException) -> bool:
    """Whether what caught it is only what called the rank's function, and now reports its end."""
    if not error.__traceback__ or threading.get_ident() != stacks.training_thread():
        return False
    catcher = error.__traceback__.tb_frame
    if launch.is_spawn_entry(catcher) or catcher.f_code.co_filename.endswith(_PROCESS_ENTRY):
        return True
    if process.training_thread is None:
        return False
    passed = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(map(_is_users, passed)) and not any(map(_is_users, stacks.walk(catcher)))


def _is_users(frame: FrameType) -> bool:
    return stacks.is_users(frame.f_code.co_filename)


class Errors(Probe):
    """Keeps the latest error of each kind as text. Holding the error would hold its tensors."""

    name = "errors"

    def __init__(
        self,
        steps: Callable[[], int],
        callers: Callable[[], Mapping[CodeType, int]],
        moves: Callable[[], int],
        on_fatal: Callable[[BaseException], None],
    ) -> None:
        self._steps, self._callers, self._moves = steps, callers, moves
        self._on_fatal = on_fatal
        self.forget()
        show_thread_error, make_record = threading.excepthook, logging.getLogRecordFactory()

        def on_thread_error(arguments: Any) -> None:
            self.note(arguments.exc_value, "thread", getattr(arguments.thread, "name", ""))
            show_thread_error(arguments)

        def on_log(*args: Any, **kwargs: Any) -> logging.LogRecord:
            record = make_record(*args, **kwargs)
            if (record.levelno or 0) >= logging.ERROR:
                self.note(sys.exc_info()[1], "handled")
            return record

        threading.excepthook = on_thread_error
        logging.setLogRecordFactory(on_log)
        patching.wrap_builtin(traceback, "print_exception", self._around_report)
        patching.wrap_builtin(traceback, "format_exception", self._around_report)
        patching.wrap_builtin(sys, "exit", self._around_exit)

    def forget(self) -> None:
        self.exit_status = 0
        self._latest: dict[str, tuple[Error, int, int]] = {}
        self._last_noted = (0, 0)
        self._has_uncaught = False

    def _around_exit(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == stacks.training_thread():
            given = args[0] if args else None
            self.exit_status = given % 256 if isinstance(given, int) else int(given is not None)
        self.note(sys.exc_info()[1], "handled")
        return original(*args, **kwargs)

    def _around_report(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.note(sys.exc_info()[1], "handled")
        return original(*args, **kwargs)

    def ends_in_error(self) -> bool:
        """Whether the latest error came after the last step."""
        return any(steps == self._steps() for _, steps, _ in list(self._latest.values()))

    def note(self, error: BaseException | None, how: str, thread: str = "") -> None:
        if not isinstance(error, Exception) and (how != "uncaught" or error is None):
            return
        identity = (id(error), id(error.__traceback__))
        if how == "handled" and (identity == self._last_noted or on_own_thread()):
            return
        self._last_noted = identity
        with _GUARD:
            if how != "uncaught" and _has_left_the_job(error):
                self._on_fatal(error)
                return
            found = self._describe(error, how)
            if thread:
                found["thread"] = thread
            self._latest.pop(how, None)
            self._latest[how] = (found, self._steps(), self._moves())

    def _describe(self, error: BaseException, how: Any) -> Error:
        return {
            "how": how,
            "type": type(error).__name__,
            "message": exceptions.message(error),
            "location": exceptions.location(error),
            "time": time.time(),
            "context": _context(error),
            "interrupted": _interrupted(error, self._callers()),
        }

    def note_uncaught(self, error: BaseException) -> None:
        if self._has_uncaught or isinstance(error, SystemExit):
            return
        self._has_uncaught, self.exit_status = True, 1
        self.note(error, "uncaught")
        found = self._latest["uncaught"][0]
        found["shortages"] = shortages.own_descriptors() + shortages.full_disks(["/dev/shm"])
        fields = exceptions.attributes(error)
        found["traceback"] = fields[names.STACKTRACE]
        eventlog.emit(names.WORKER_EXCEPTION, fields, body=describe(error), severity=ERROR)

    def read(self, moment: Moment) -> list[Error] | None:
        if not (moment.idle_s or moment.in_detail or moment.ending):
            return None
        steps, moves = self._steps(), self._moves()
        found: list[Error] = [
            error | {"steps_since": steps - steps_then, "moves_since": moves - moves_then}
            for error, steps_then, moves_then in list(self._latest.values())
        ]
        current = frames.exceptions().get(stacks.training_thread())
        current = current[1] if isinstance(current, tuple) else current  # A tuple before 3.12.
        if isinstance(current, Exception) and not self._has_uncaught:
            found.append(self._describe(current, "in_flight"))
        return found or None

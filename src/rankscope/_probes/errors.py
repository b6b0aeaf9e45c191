"""The worker's errors, wherever they went: uncaught, in a thread, handled, or still in flight."""

import dis
import logging
import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from types import CodeType
from typing import Any

from rankscope._base import names, patching, shortages, stacks
from rankscope._base.errors import Guard, describe, on_own_thread
from rankscope._base.records import ERROR
from rankscope._base.status import Error
from rankscope._base.values import shorten
from rankscope._instruments import eventlog
from rankscope._probes.probe import Moment, Probe

_MAX_CONTEXT = 4
_GUARD = Guard("noting an error")


def _location(error: BaseException) -> str:
    frames = [
        (frame.f_code.co_filename, line or 0, frame.f_code.co_name)
        for frame, line in traceback.walk_tb(error.__traceback__)
    ]
    if isinstance(error, SyntaxError) and error.filename and error.lineno:
        frames.append((error.filename, error.lineno, ""))
    return stacks.locate(frames)


def _message(error: BaseException, limit: int) -> str:
    return shorten(describe(error).partition(": ")[2], limit)


def _context(error: BaseException) -> list[tuple[str, str, str]]:
    chain: list[BaseException] = [error]
    while (earlier := chain[-1].__cause__ or chain[-1].__context__) and len(chain) < 32:
        chain.append(earlier)
    oldest_first = [each for each in chain[:0:-1] if isinstance(each, Exception)][:_MAX_CONTEXT]
    return [(type(each).__name__, _message(each, 1024), _location(each)) for each in oldest_first]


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


class Errors(Probe):
    """Keeps the latest error of each kind as text. Holding the error would hold its tensors."""

    name = "errors"

    def __init__(
        self,
        steps: Callable[[], int],
        callers: Callable[[], Mapping[CodeType, int]],
        moves: Callable[[], int],
    ) -> None:
        self._steps, self._callers, self._moves = steps, callers, moves
        self._latest: dict[str, tuple[Error, int, int]] = {}
        self._last_noted = (0, 0)
        self._has_uncaught = False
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
        patching.wrap_builtin(sys, "exit", self._around_report)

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
            found = self._describe(error, how)
            if thread:
                found["thread"] = thread
            self._latest.pop(how, None)
            self._latest[how] = (found, self._steps(), self._moves())

    def _describe(self, error: BaseException, how: Any) -> Error:
        return {
            "how": how,
            "type": type(error).__name__,
            "message": _message(error, 4096),
            "location": _location(error),
            "time": time.time(),
            "context": _context(error),
            "interrupted": _interrupted(error, self._callers()),
        }

    def note_uncaught(self, error: BaseException) -> None:
        if self._has_uncaught or isinstance(error, SystemExit):
            return
        self._has_uncaught = True
        self.note(error, "uncaught")
        found = self._latest["uncaught"][0]
        found["shortages"] = shortages.own_descriptors() + shortages.full_disks(["/dev/shm"])
        with _GUARD:
            lines = traceback.TracebackException.from_exception(error).format()
            found["traceback"] = shorten("".join(lines), 32_768)
        fields = {
            names.EXCEPTION_TYPE: found["type"],
            names.EXCEPTION_MESSAGE: found["message"],
            names.LOCATION: found["location"],
            names.STACKTRACE: found.get("traceback", ""),
        }
        eventlog.emit(names.WORKER_EXCEPTION, fields, body=describe(error), severity=ERROR)

    def read(self, moment: Moment) -> list[Error] | None:
        if not (moment.idle_s or moment.in_detail or moment.ending):
            return None
        steps, moves = self._steps(), self._moves()
        found: list[Error] = [
            error | {"steps_since": steps - steps_then, "moves_since": moves - moves_then}
            for error, steps_then, moves_then in list(self._latest.values())
        ]
        current: Any = sys._current_exceptions().get(threading.main_thread().ident or 0)
        current = current[1] if isinstance(current, tuple) else current  # A tuple before 3.12.
        if isinstance(current, Exception) and not self._has_uncaught:
            found.append(self._describe(current, "in_flight"))
        return found or None

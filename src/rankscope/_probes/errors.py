"""The worker's errors, wherever they went: uncaught, in a thread, handled, or still in flight."""

import dis
import logging
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from types import CodeType, FrameType
from typing import Any, NamedTuple, TypeGuard

from rankscope._base import names
from rankscope._base.errors import Guard, describe, on_own_thread
from rankscope._base.interpreter import exceptions, frames, patching, stacks
from rankscope._base.job import launch
from rankscope._base.records import ERROR
from rankscope._base.state import process
from rankscope._base.system import shortages
from rankscope._instruments import eventlog
from rankscope._model.codec import replace
from rankscope._model.parts.errors import EarlierError, Error, Errors, How
from rankscope._probes.probe import Moment, Probe
from rankscope._probes.timing.steps import StepProbe, error_id

_MAX_CONTEXT = 4
_PROCESS_ENTRY = "/multiprocessing/process.py"
_END_OF_DATA = (StopIteration, StopAsyncIteration)
# Handlers for these catch whatever goes wrong.
_CATCH_ALLS = (Exception, RuntimeError, OSError)
# In a job with no optimizer, a handler that lasts for so many moves is no longer cleaning up.
_SURVIVED_MOVES = 4
_GUARD = Guard("noting an error")


def _is_failure(error: BaseException | None) -> TypeGuard[Exception]:
    """Not an exit, nor the end of an iterator."""
    return isinstance(error, Exception) and not isinstance(error, _END_OF_DATA)


def _context(
    error: BaseException, is_survived: Callable[[BaseException], bool]
) -> list[EarlierError]:
    chain: list[BaseException] = [error]
    while len(chain) < 32:
        last = chain[-1]
        earlier = last.__context__ if last.__cause__ is None else last.__cause__
        if earlier is None or is_survived(earlier):
            break
        chain.append(earlier)
    oldest_first = [each for each in chain[:0:-1] if _is_failure(each)][:_MAX_CONTEXT]
    return [
        EarlierError(type(each).__name__, exceptions.message(each, 1024), exceptions.location(each))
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


def _is_caught_by_name(error: BaseException) -> bool:
    """Whether the code that caught it names its very class, as in `except EarlyStop`."""
    kind, trace = type(error), error.__traceback__
    if trace is None or kind in _CATCH_ALLS:
        return False
    code = trace.tb_frame.f_code
    return kind.__name__ in (*code.co_names, *code.co_varnames, *code.co_freevars)


def _has_left_the_job(error: BaseException) -> bool:
    """Whether it was caught by the framework that called the rank's function, and so is fatal."""
    if not error.__traceback__ or threading.get_ident() != stacks.training_thread():
        return False
    catcher = error.__traceback__.tb_frame
    if launch.is_spawn_entry(catcher) or catcher.f_code.co_filename.endswith(_PROCESS_ENTRY):
        return True
    if process.training_thread is None:
        return False
    passed = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(map(_is_users, passed)) and not any(map(_is_users, stacks.walk(catcher)))


def _folder_being_written(error: BaseException) -> str | None:
    """The folder, if this was raised in `torch.save`, whose errors name no file and no cause."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        code = frame.f_code
        if code.co_name == "save" and code.co_filename.endswith("/torch/serialization.py"):
            file = frame.f_locals.get("f")
            path = file if isinstance(file, str | os.PathLike) else getattr(file, "name", "")
            return os.path.dirname(os.path.abspath(str(path)))
    return None


def _is_users(frame: FrameType) -> bool:
    return stacks.is_users(frame.f_code.co_filename)


class _Noted(NamedTuple):
    """An error, and how far the worker had got when it was raised."""

    error: Error
    steps: int
    moves: int


class ErrorsProbe(Probe):
    """Keeps the latest error of each kind as text. Holding the error would hold its tensors."""

    name = "errors"

    def __init__(
        self, steps: StepProbe, moves: Callable[[], int], on_fatal: Callable[[BaseException], None]
    ) -> None:
        self._steps, self._moves, self._on_fatal = steps, moves, on_fatal
        self.on_error: Callable[[BaseException], None] = lambda error: None
        self.forget()
        patching.wrap_builtin(threading, "excepthook", self._around_thread_hook)
        # A wrapper around a later call would be on the stack, where loguru looks for the caller.
        patching.observe(logging.Logger, "makeRecord", after=self._on_log)
        for name in ("print_exception", "format_exception"):
            patching.observe(traceback, name, before=self._on_report)
        patching.wrap_builtin(sys, "exit", self._around_exit)

    def forget(self) -> None:
        self.exit_status: int | None = None
        self._latest: dict[How, _Noted] = {}
        self._last_noted = (0, 0)
        self._in_flight: tuple[int, int] = (0, 0)
        """The `id` of what the training thread is handling, and the moves before that."""
        self._has_uncaught = False

    def _around_thread_hook(self, show: Callable[[Any], None], arguments: Any) -> None:
        self.note(arguments.exc_value, "thread", getattr(arguments.thread, "name", ""))
        show(arguments)

    def _around_exit(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        given = args[0] if args else None
        status = given % 256 if isinstance(given, int) else int(given is not None)
        if threading.get_ident() == stacks.training_thread():
            self.exit_status = status
        self.note(sys.exc_info()[1], "handled", leaves_quietly=status == 0)
        return original(*args, **kwargs)

    def _on_log(self, record: logging.LogRecord, *args: Any, **kwargs: Any) -> None:
        if (record.levelno or 0) >= logging.ERROR:
            self._on_report()
        elif not self._steps.count and (handled := self._latest.get("handled")):
            handled.error.went_on |= not sys.exc_info()[0]

    def _on_report(self, *args: Any, **kwargs: Any) -> None:
        self.note(sys.exc_info()[1], "handled")

    def _is_survived(self, error: BaseException) -> bool:
        """Whether the job has worked on inside its handler, as after a missing checkpoint."""
        if self._steps.progress():
            return self._steps.survived is not None and error_id(error) == self._steps.survived
        seen, moves_then = self._in_flight
        return id(error) == seen and self._moves() - moves_then > _SURVIVED_MOVES

    def ends_in_error(self) -> bool:
        """Whether the latest error came after the last step."""
        return any(steps == self._steps.progress() for _, steps, _ in list(self._latest.values()))

    def note(
        self, error: BaseException | None, how: How, thread: str = "", leaves_quietly: bool = False
    ) -> None:
        if error is None or (how == "handled" and not _is_failure(error)):
            return
        if how == "thread" and not isinstance(error, Exception):
            return
        identity = (id(error), id(error.__traceback__))
        if how == "handled" and (
            identity == self._last_noted or on_own_thread() or self._is_survived(error)
        ):
            return
        self._last_noted = identity
        with _GUARD:
            if how != "uncaught" and _has_left_the_job(error):
                self._on_fatal(error)
                return
            if how != "thread":
                self.on_error(error)
            found = self._describe(error, how)
            if thread:
                found.thread = thread
            if leaves_quietly and _is_caught_by_name(error):
                found.expected = True
            self._latest.pop(how, None)
            self._latest[how] = _Noted(found, self._steps.progress(), self._moves())

    def _describe(self, error: BaseException, how: How) -> Error:
        return Error(
            how=how,
            type=type(error).__name__,
            message=exceptions.message(error),
            location=exceptions.location(error),
            time=time.time(),
            context=_context(error, self._is_survived),
            interrupted=_interrupted(error, self._steps.callers),
        )

    def note_uncaught(self, error: BaseException) -> None:
        if self._has_uncaught or isinstance(error, SystemExit):
            return
        self._has_uncaught, self.exit_status = True, 1
        self.note(error, "uncaught")
        found = self._latest["uncaught"].error
        found.shortages = shortages.own_descriptors() + shortages.full_disks(["/dev/shm"])
        if (folder := _folder_being_written(error)) is not None:
            found.shortages += shortages.file_size_limit() + shortages.full_disks([folder])
        fields = exceptions.attributes(error)
        found.traceback = fields[names.STACKTRACE]
        eventlog.emit(names.WORKER_EXCEPTION, fields, body=describe(error), severity=ERROR)

    def _lasting_error(self, moment: Moment, moves: int) -> BaseException | None:
        """What the training thread is handling, unless it has only just caught it.

        Holding a short-lived exception would keep its frames alive after the job has left them.
        """
        thread, before = stacks.training_thread(), self._in_flight[0]
        if (address := frames.handled_error(thread, id)) != before:
            self._in_flight = (address, moves)
        if address == id(None) or not (address == before or moment.in_detail or moment.ending):
            return None
        error: BaseException | None = frames.handled_error(thread, lambda found: found)
        return error

    def read(self, moment: Moment) -> Errors | None:
        steps, moves = self._steps.progress(), self._moves()
        is_wanted = moment.idle_s or moment.in_detail or moment.ending
        if steps and not is_wanted:
            return None
        current = self._lasting_error(moment, moves)
        if not is_wanted:
            return None
        found = [
            replace(error, steps_since=steps - steps_then, moves_since=moves - moves_then)
            for error, steps_then, moves_then in list(self._latest.values())
        ]
        if _is_failure(current) and not (self._has_uncaught or self._is_survived(current)):
            found.append(self._describe(current, "in_flight"))
        return Errors(found) if found else None

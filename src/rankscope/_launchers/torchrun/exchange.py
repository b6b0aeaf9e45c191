"""What a worker tells its agent, through small files on the node's own disk."""

import json
import os
import re
import signal
import sysconfig
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

PULSE_S = 0.5
PULSE_SUFFIX, END_SUFFIX, STACK_SUFFIX = ".pulse", ".end", ".stack"
MAX_FRAMES = 24
# Asks a worker that holds the GIL for its stack. Far from the signals that frameworks use.
STACK_SIGNAL: int | None = signal.SIGRTMAX - 3 if hasattr(signal, "SIGRTMAX") else None

Frame = tuple[str, int, str]

_FRAME_LINE = re.compile(r'File "(.+)", line (\d+),? in (.+)')
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_RANKSCOPE = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))


class Pulse(NamedTuple):
    """Rewritten twice a second. The worker's thread needs the GIL to do so."""

    beat: int
    pid: int
    memory: int
    flushes_on_sigterm: bool
    steps: int
    activity: int
    """Changes with each step, collective and timed call. Zero until there has been one."""
    modules: int
    """Importing is progress too, and can take minutes on a shared file system."""
    waiting: bool | None
    reached: dict[str, int] | None
    collective: str
    usual: bool | None
    frames: Sequence[Frame]
    """The main thread's stack, outermost first. Empty while there is progress."""
    shares: Sequence[float]
    step_s: float
    functions: dict[str, float]


class End(NamedTuple):
    """Written once, when the worker's code has returned or raised."""

    time: float
    error_type: str = ""
    message: str = ""
    location: str = ""
    traceback: str = ""


def write(descriptor: int, message: Pulse | End) -> None:
    os.pwrite(descriptor, json.dumps(message).encode() + b"\n", 0)


def read(path: str) -> Any:
    """The fields of the message in a file. None if there is none, or it is half written."""
    try:
        with open(path, "rb", buffering=0) as file:
            return json.loads(file.read().partition(b"\n")[0].decode())
    except (OSError, ValueError):
        return None


def frames_in(text: str) -> list[Frame]:
    """The frames of a printed traceback or stack, in the order in which they stand."""
    return [(file, int(line), name) for file, line, name in _FRAME_LINE.findall(text)]


def frames_in_dump(text: str) -> list[Frame]:
    """The frames of the first stack that `faulthandler` wrote, outermost first."""
    start = text.find("Current thread")
    return frames_in(text[max(start, 0) :].partition("\n\n")[0])[::-1]


def _is_users(file: str) -> bool:
    installed = "-packages/" in file or file.startswith((_STANDARD_LIBRARY, _RANKSCOPE))
    return not installed and not file.startswith("<")


def locate(frames: Sequence[Frame]) -> str:
    """The innermost line of the user's own code, as `train.py:41`."""
    inner_first = frames[::-1]
    for file, line, _ in [frame for frame in inner_first if _is_users(frame[0])] or inner_first:
        return f"{os.path.basename(file)}:{line}"
    return ""


def render(frames: Iterable[Frame]) -> list[str]:
    return [
        f"{file.rpartition('-packages/')[2]}:{line} in {name}"
        for file, line, name in frames
        if not file.startswith(_RANKSCOPE)
    ]

"""Taking Python stacks, parsing printed ones, and finding the user's own code in them."""

import re
import threading
from collections.abc import Iterable, Sequence
from types import FrameType

from rankscope._base.interpreter.frames import FrameSnapshot, stack
from rankscope._base.state import process

StackFrame = tuple[str, int, str]
"""A file, a line and a function name. In a list of them, the outermost frame comes first."""

MAX_FRAMES = 24
_PRINTED = re.compile(r'File "(.+)", line (\d+),? in (.+)')
_RANKSCOPE = __file__.rsplit("/", 3)[0] + "/"
_INSTALLED = re.compile(r"-packages/|/lib(?:64)?/python3\.\d+t?/|/torchinductor_|^<")


def training_thread() -> int:
    return process.training_thread or threading.main_thread().ident or 0


def training_stack() -> list[FrameSnapshot]:
    """Return the training thread's stack, innermost frame first."""
    return stack(training_thread())


def walk(frame: FrameType | None) -> Iterable[FrameType]:
    """Yield a frame and its callers. For another thread's frames, use `frames.stack`."""
    while frame:
        yield frame
        frame = frame.f_back


def training_frames() -> list[StackFrame]:
    return [(f.f_code.co_filename, f.f_lineno or 0, f.f_code.co_name) for f in training_stack()][
        ::-1
    ]


def frames_in(text: str) -> list[StackFrame]:
    """Parse the frames of a printed traceback or stack, in their printed order."""
    return [(file, int(line), name) for file, line, name in _PRINTED.findall(text)]


def frames_in_dump(text: str) -> list[StackFrame]:
    """Parse the current thread's stack, or else the first, in the output of `faulthandler`."""
    start = text.find("Current thread")
    return frames_in(text[max(start, 0) :].partition("\n\n")[0])[::-1]


def is_ours(file: str) -> bool:
    return file.startswith(_RANKSCOPE)


def is_users(file: str) -> bool:
    return not (_INSTALLED.search(file) or is_ours(file))


def users_frame(frames: Sequence[StackFrame]) -> StackFrame | None:
    """Return the innermost frame of the user's own code, or else the innermost of all."""
    own = (frame for frame in reversed(frames) if is_users(frame[0]))
    return next(own, frames[-1] if frames else None)


def locate(frames: Sequence[StackFrame]) -> str:
    """Format the user's innermost frame as `train.py:41`."""
    frame = users_frame(frames)
    return f"{frame[0].rpartition('/')[2]}:{frame[1]}" if frame else ""


def describe_place(frames: Sequence[StackFrame]) -> str:
    """Format the user's innermost frame as `train.py:41 in load`, with its caller if any."""
    own = [frame for frame in frames if is_users(frame[0])][-2:] or list(frames[-1:])
    places = [
        f"{file.rpartition('/')[2]}:{line}{'' if name.startswith('<') else f' in {name}'}"
        for file, line, name in reversed(own)
    ]
    return ", called from ".join(dict.fromkeys(places))


def render(frames: Iterable[StackFrame]) -> list[str]:
    return [
        f"{file.rpartition('-packages/')[2]}:{line} in {name}"
        for file, line, name in frames
        if not is_ours(file)
    ]

"""Where the main thread is, once the worker has stopped making progress, or when asked."""

import linecache
import os
import threading
import time

from rankscope._base.interpreter import stacks
from rankscope._base.interpreter.frames import FrameSnapshot
from rankscope._base.state import process
from rankscope._model.parts.stack import Stack, WaitsIn
from rankscope._probes.probe import Moment, Probe

_CALLS = ("torch/distributed/distributed_c10d.py", "torch/distributed/rendezvous.py")
_THREAD_CPU_CLOCK = 6
_LIBRARY = ("torch/distributed/", "torch/autograd/", "torch/nn/parallel/")


def may_wait(frame: FrameSnapshot | None) -> bool:
    """A quick guess at whether the innermost frame is in a call that waits for a collective."""
    if frame is None:
        return False
    file = frame.f_code.co_filename
    return any(part in file for part in _LIBRARY) or "wait" in frame.f_code.co_names


def _waits_in(frames: list[stacks.StackFrame]) -> WaitsIn:
    file, line, _ = frames[-1]
    if file.endswith(_CALLS):
        return "call"
    if any(part in frame[0] for frame in frames[-4:] for part in _LIBRARY):
        return "library"
    is_standard = "/lib/python3" in file and "-packages/" not in file
    return "library" if not is_standard and ".wait(" in linecache.getline(file, line) else ""


def _cpu_time() -> float:
    """The training thread's CPU time. `pthread_getcpuclockid` would crash if it had ended."""
    wanted = stacks.training_thread()
    native = os.getpid()
    if process.training_thread:
        native = next((t.native_id or 0 for t in threading.enumerate() if t.ident == wanted), 0)
    try:
        return time.clock_gettime(~native << 3 | _THREAD_CPU_CLOCK)
    except OSError:
        return 0.0


def _main_frames() -> list[stacks.StackFrame]:
    frames = stacks.training_frames()
    while frames and stacks.is_ours(frames[-1][0]):  # As in our handler of SIGTERM.
        frames.pop()
    return frames


def _render(frames: list[stacks.StackFrame]) -> list[str]:
    """Deep inside a library, the user's own frames must still show."""
    inner = len(frames) - stacks.MAX_FRAMES
    outer = [frame for frame in frames[: max(inner, 0)] if stacks.is_users(frame[0])][-6:]
    return stacks.render([*outer, *frames[-stacks.MAX_FRAMES :]])


def current_frames() -> list[str]:
    return _render(_main_frames())


class StackProbe(Probe):
    name = "stack"

    def __init__(self) -> None:
        self._cpu_at_stall: tuple[float, float] | None = None

    def read(self, moment: Moment) -> Stack | None:
        if not moment.idle_s:
            self._cpu_at_stall = None
        if not (moment.idle_s or moment.in_detail):
            return None
        if not (frames := _main_frames()):
            return None
        cpu, now = _cpu_time(), time.monotonic()
        first_cpu, since = self._cpu_at_stall = self._cpu_at_stall or (cpu, now)
        return Stack(
            frames=_render(frames),
            place=stacks.describe_place(frames),
            waits_in=_waits_in(frames),
            cpu_share=round((cpu - first_cpu) / max(now - since, 0.001), 6),
        )

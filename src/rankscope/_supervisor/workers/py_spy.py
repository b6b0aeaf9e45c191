"""Reading a process's stack from outside, where py-spy is installed and may trace it."""

import json
import shutil
import subprocess
from itertools import takewhile
from typing import NamedTuple

from rankscope._base.interpreter.stacks import StackFrame

_TIMEOUT_S = 10
_MAX_NATIVE_FRAMES = 12


class _SpiedFrame(NamedTuple):
    filename: str
    short_filename: str | None
    line: int
    name: str
    module: str | None
    """The shared library, if the frame is native."""


def _main_thread(pid: int, option: str) -> list[_SpiedFrame]:
    """Return the main thread's frames, the innermost first, or none if py-spy cannot get them."""
    if (program := shutil.which("py-spy")) is None:
        return []
    command = [program, "dump", option, "--json", "--pid", str(pid)]
    try:
        result = subprocess.run(
            command, capture_output=True, timeout=_TIMEOUT_S, stdin=subprocess.DEVNULL
        )
        threads = json.loads(result.stdout.decode(errors="replace"))
        main = (t for t in threads if t["os_thread_id"] == pid or t["thread_name"] == "MainThread")
        frames = next(main, threads[-1])["frames"]
        return [_SpiedFrame(*(frame[key] for key in _SpiedFrame._fields)) for frame in frames]
    except (OSError, subprocess.TimeoutExpired, ValueError, LookupError, TypeError):
        return []


def python_stack(pid: int) -> list[StackFrame]:
    """Return the Python frames, the outermost first. This only reads the process's memory."""
    return [(f.filename, f.line, f.name) for f in reversed(_main_thread(pid, "--nonblocking"))]


def native_stack(pid: int) -> list[str]:
    """Return the C frames inside the last Python call, the outermost first."""
    lines = []
    for frame in takewhile(lambda each: each.module, _main_thread(pid, "--native")):
        place = (frame.short_filename or frame.filename) + (f":{frame.line}" if frame.line else "")
        lines.append("[native] " + f"{frame.name} ({place})"[:200])
    return lines[:_MAX_NATIVE_FRAMES][::-1]

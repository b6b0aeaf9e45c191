"""Reducing a sampled stack to the job's own frames, and the library call at its end."""

import linecache
import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import compress
from operator import itemgetter

from rankscope._base.interpreter import stacks
from rankscope._base.interpreter.frames import Place
from rankscope._base.interpreter.short_names import plain_name, short_path
from rankscope._model.parts.hotspots import LEFT_OUT, CodeLine

_OUTER_FRAMES, _INNER_FRAMES = 3, 8
_BASIC = re.compile(
    r"-packages/torch/|/lib(64)?/python3\.\d+t?/(?!.*-packages/)|/torchinductor_|^<"
)
# These only pass a call on.
_PLUMBING = re.compile(
    r"torch/(nn/modules/(module|container)|utils/_contextlib|_dynamo/(eval_frame|external_utils))"
    r"\.py$|/contextlib\.py$|^<"
)
_PASSES_ON = ("wrapper", "wrapped", "inner", "fn")
_READS_DEVICE = re.compile(
    r"\.(item|cpu|tolist|numpy|nonzero|cuda|to)\(|synchronize\(|\b(float|int|bool)\("
    r"|\bis(nan|inf|finite)\(|\b(if|assert) .*\.(any|all)\(\)"
)
_BLOCKED = ("threading.py", "queue.py", "queues.py", "selectors.py", "connection.py")
_COMPILER = CodeLine("the compiler", "torch/_dynamo/convert_frame.py", 0)
_FILE = itemgetter(0)

_is_users = lru_cache(maxsize=4096)(stacks.is_users)


@lru_cache(maxsize=4096)
def _is_third_party(file: str) -> bool:
    return not (_BASIC.search(file) or stacks.is_ours(file))


@lru_cache(maxsize=4096)
def _is_compiler(file: str) -> bool:
    return file.endswith(_COMPILER.file)


@lru_cache(maxsize=4096)
def _says_something(file: str, function: str) -> bool:
    is_plumbing = _PLUMBING.search(file) or function.rpartition(".")[2] in _PASSES_ON
    return not (is_plumbing or stacks.is_ours(file))


@lru_cache(maxsize=4096)
def _code_line(file: str, function: str, line: int) -> CodeLine:
    return CodeLine(plain_name(function), short_path(file), line)


def fold(innermost_first: Sequence[Place], may_lack_own: bool = False) -> tuple[CodeLine, ...]:
    """Outermost first. For a job that is an installed program, that program counts as its own."""
    indexes = range(len(innermost_first))
    own = list(compress(indexes, map(_is_users, map(_FILE, innermost_first))))
    if not may_lack_own and (not own or not innermost_first[own[0]][0].endswith(".py")):
        own = list(compress(indexes, map(_is_third_party, map(_FILE, innermost_first)))) or own
    found: list[CodeLine] = []
    for at in reversed(own):
        file, function, line = innermost_first[at]
        frame = _code_line(file, function, line or 1)
        if found and found[-1][:2] == frame[:2]:  # A recursion, or a comprehension.
            found.pop()
        found.append(frame)
    if len(found) > _OUTER_FRAMES + _INNER_FRAMES:
        found[_OUTER_FRAMES:-_INNER_FRAMES] = [LEFT_OUT]
    return (*found, *_library_calls(innermost_first[: own[0]] if own else innermost_first))


def _library_calls(innermost_first: Sequence[Place]) -> list[CodeLine]:
    """The function that the job called, and the innermost that is neither torch's nor Python's."""
    if any(map(_is_compiler, map(_FILE, innermost_first))):
        return [_COMPILER]
    called = next((f for f in reversed(innermost_first) if _says_something(f[0], f[1])), None)
    if called is None:
        return []
    inner = (f for f in innermost_first if _is_third_party(f[0]) and _says_something(f[0], f[1]))
    return list(dict.fromkeys(_code_line(*each[:2], 0) for each in (called, next(inner, called))))


def is_blocked(innermost_first: Sequence[Place]) -> bool:
    """Whether the thread waits on a lock, a queue or a pipe of the standard library's."""
    frames = (file for file, _, _ in innermost_first if not stacks.is_ours(file))
    file = next(frames, "")
    return file.endswith(_BLOCKED) and not _is_third_party(file)


@lru_cache(maxsize=1024)
def may_read_device(place: Place) -> bool:
    """Whether the line has a call that makes the host wait until the device has caught up."""
    file, _, line = place
    is_printing = file.endswith("torch/_tensor_str.py")
    return is_printing or bool(_READS_DEVICE.search(linecache.getline(file, line or 0)))

"""Turning the job's exceptions into text. Keeping an exception would keep its tensors alive."""

import traceback

from rankscope._base import names
from rankscope._base.errors import Guard, describe
from rankscope._base.interpreter import stacks
from rankscope._base.masking.masker import QUICK_S, Masker
from rankscope._base.records import Attributes
from rankscope._base.state import process
from rankscope._base.values import shorten


def _shorten(text: str, limit: int) -> str:
    """Mask before cutting, because half of a secret would not be recognized."""
    if len(text) > limit:
        masker = process.masker or Masker()
        text = masker.mask_now(text, QUICK_S)
    return shorten(text, limit)


def location(error: BaseException) -> str:
    frames = [
        (frame.f_code.co_filename, line or 0, frame.f_code.co_name)
        for frame, line in traceback.walk_tb(error.__traceback__)
    ]
    if isinstance(error, SyntaxError) and error.filename and error.lineno:
        frames.append((error.filename, error.lineno, ""))
    return stacks.locate(frames)


def message(error: BaseException, limit: int = 4096) -> str:
    return _shorten(describe(error).partition(": ")[2], limit)


def attributes(error: BaseException) -> Attributes:
    found = {
        names.EXCEPTION_TYPE: type(error).__name__,
        names.EXCEPTION_MESSAGE: message(error),
        names.LOCATION: location(error),
        names.STACKTRACE: "",
    }
    with Guard("noting an error"):
        lines = traceback.TracebackException.from_exception(error).format()
        found[names.STACKTRACE] = _shorten("".join(lines), 32_768)
    return found

"""Writing to the console from our threads, without taking the locks of Python's streams.

A fork, a signal handler or the interpreter's exit hangs or aborts if it finds such a lock held.
"""

import os
import select
import sys
from typing import TextIO

from rankscope._base.state import process
from rankscope._base.text import printable

_SAY_TIMEOUT_S = 0.2


def write_all(descriptor: int, data: bytes) -> None:
    while data:
        try:
            data = data[os.write(descriptor, data) :]
        except BlockingIOError:
            select.select([], [descriptor], [])


def write(stream: TextIO, text: str) -> None:
    if stream is sys.__stdout__ or stream is sys.__stderr__:
        write_all(stream.fileno(), text.encode(stream.encoding, stream.errors or "strict"))
        return
    stream.write(text)
    if hasattr(stream, "flush"):
        stream.flush()


def say(message: str) -> None:
    """Print one line to standard error. If nobody reads it, give up, so that exit cannot hang."""
    start, process.console_mid_line = "\n" * process.console_mid_line, False
    line = f"{start}rankscope: {printable(message)}\n".encode("utf-8", "backslashreplace")
    try:
        # If the process started with standard error closed, descriptor 2 may be any file.
        if sys.__stderr__ and select.select([], [2], [], _SAY_TIMEOUT_S)[1]:
            os.write(
                2, line if len(line) <= select.PIPE_BUF else line[: select.PIPE_BUF - 1] + b"\n"
            )
    except OSError:
        pass

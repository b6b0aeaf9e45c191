"""`rankscope top`: the live view of a job."""

import os
import select
import signal
import sys
import termios
import time
import tty
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from rich.console import Console
from rich.live import Live

from rankscope._cli.choice import Choice
from rankscope._report import screen
from rankscope._report.live.job import LiveJob
from rankscope._report.live.view import View

_PERIOD_S = 1.0
# A login node is shared, so `top` takes at most this share of a core, and may update less often.
_MAX_LOAD = 0.25
_ONCE_LINES = 48
_KEYS = "arrows scroll, q quits"
# How far each key scrolls: a number of rows, and a number of pages.
_MOVES = {
    **dict.fromkeys((b"j", b"\x1b[B"), (1, 0)),
    **dict.fromkeys((b"k", b"\x1b[A"), (-1, 0)),
    **dict.fromkeys((b" ", b"\x1b[6~"), (0, 1)),
    **dict.fromkeys((b"b", b"\x1b[5~"), (0, -1)),
}


@contextmanager
def _keyboard() -> Iterator[list[int]]:
    """Make keys readable as they are pressed. Yield stdin's descriptor, if it is a terminal."""
    if not os.isatty(0):
        yield []
        return
    before = termios.tcgetattr(0)
    try:
        tty.setcbreak(0)
        yield [0]
    finally:
        with suppress(termios.error):  # The terminal has gone.
            termios.tcsetattr(0, termios.TCSAFLUSH, before)


def _watch(chosen: Choice, job: LiveJob, console: Console) -> None:
    """Redraw the screen until the job ends or the user quits."""
    view, due = View(job, console), time.monotonic() + _PERIOD_S
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the terminal is restored.
    with _keyboard() as keyboard, Live(console=console, screen=True, auto_refresh=False) as live:
        while job.is_running:
            began = time.process_time()  # CPU time leaves out waiting for a slow terminal.
            if is_due := time.monotonic() >= due:
                job.update(chosen.again())
            live.update(view.draw(console.height, _KEYS if keyboard else ""), refresh=True)
            if is_due:
                due = time.monotonic() + max(_PERIOD_S, (time.process_time() - began) / _MAX_LOAD)
            if select.select(keyboard, [], [], max(due - time.monotonic(), 0))[0]:
                keys = os.read(0, 256)
                if not keys or b"q" in keys:
                    return
                for key, (rows, pages) in _MOVES.items():
                    view.first += keys.count(key) * (rows + pages * view.room)


def main(arguments: Namespace) -> int:
    chosen, console = (
        Choice(arguments.directories, arguments.job, arguments.role),
        screen.console(),
    )
    job = LiveJob(chosen.run)
    job.update(chosen.run)
    height = _ONCE_LINES
    if sys.stdout.isatty() and not (arguments.once or console.is_dumb_terminal):
        _watch(chosen, job, console)
        height = console.height - 1
    console.print(View(job, console).draw(height), soft_wrap=True)
    return 0

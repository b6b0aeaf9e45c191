"""Starting a process of our own that must outlast whatever ends the job."""

import os
import signal
import subprocess
import sys
from collections.abc import Sequence


def start_helper(
    arguments: Sequence[str], descriptors: Sequence[int], keep_console: bool = False
) -> "subprocess.Popen[bytes]":
    """Run Python, deaf to every signal but SIGKILL: a scheduler signals a job's every process."""
    console = None if keep_console else subprocess.DEVNULL
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # It is inherited.
    try:
        return subprocess.Popen(
            [sys.executable, *arguments],
            stdin=subprocess.DEVNULL,
            stdout=console,
            stderr=console,
            pass_fds=descriptors,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path[1:]))},
            start_new_session=True,
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

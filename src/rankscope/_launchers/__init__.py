"""Launchers: they start, stop and name the workers, and tell the supervisor."""

import gc
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

_BOOT_DIRECTORY = os.path.join(os.path.dirname(__file__), "boot")


def boot_variables(inherited: Mapping[str, str]) -> dict[str, str]:
    """What makes Python start rankscope in a worker, with no change to its script."""
    entries = filter(None, (_BOOT_DIRECTORY, inherited.get("PYTHONPATH")))
    return {"PYTHONPATH": os.pathsep.join(entries)}


@contextmanager
def lasting_imports() -> Iterator[None]:
    """Keep the collector from going over what these imports make, now or later.

    That is a fifth of the time of `import torch`. It is for a process that runs no code of the job.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        if was_enabled:
            gc.enable()


def remove_boot_variables() -> None:
    """This process's own subprocesses then start as they would have."""
    os.environ.pop("_RANKSCOPE_COMMAND", None)
    entries = os.environ.pop("PYTHONPATH", "").split(os.pathsep)
    if rest := os.pathsep.join(entry for entry in entries if entry != _BOOT_DIRECTORY):
        os.environ["PYTHONPATH"] = rest

"""The two ways to observe a job: beside a torchrun agent, or around any other command."""

import os
from collections.abc import Mapping

_BOOT_DIRECTORY = os.path.join(os.path.dirname(__file__), "boot")


def boot_variables(inherited: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that make a worker load rankscope, with no change to its script."""
    entries = filter(None, (_BOOT_DIRECTORY, inherited.get("PYTHONPATH")))
    return {"PYTHONPATH": os.pathsep.join(entries)}


def remove_boot_variables() -> None:
    """Make this process's subprocesses start without rankscope."""
    os.environ.pop("_RANKSCOPE_COMMAND", None)
    entries = os.environ.pop("PYTHONPATH", "").split(os.pathsep)
    if rest := os.pathsep.join(entry for entry in entries if entry != _BOOT_DIRECTORY):
        os.environ["PYTHONPATH"] = rest

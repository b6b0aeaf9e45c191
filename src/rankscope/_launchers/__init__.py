"""Launchers: they start, stop and name the workers, and tell the supervisor."""

import os
from collections.abc import Mapping

_BOOT_DIRECTORY = os.path.join(os.path.dirname(__file__), "boot")


def boot_variables(inherited: Mapping[str, str]) -> dict[str, str]:
    """What makes Python start rankscope in a worker, with no change to its script."""
    entries = filter(None, (_BOOT_DIRECTORY, inherited.get("PYTHONPATH")))
    return {"PYTHONPATH": os.pathsep.join(entries)}


def remove_boot_variables() -> None:
    """This process's own subprocesses then start as they would have."""
    os.environ.pop("_RANKSCOPE_COMMAND", None)
    entries = os.environ.pop("PYTHONPATH", "").split(os.pathsep)
    if rest := os.pathsep.join(entry for entry in entries if entry != _BOOT_DIRECTORY):
        os.environ["PYTHONPATH"] = rest

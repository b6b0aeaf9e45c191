"""Telling a newcomer, once, why the library alone records nothing."""

import os
import sys

from rankscope._base.console import say
from rankscope._base.errors import Guard
from rankscope._base.settings import Options, sdk_disabled
from rankscope._base.state import process

_HINT = (
    "nothing is being recorded. Set RANKSCOPE_DIR=rankscope-runs to keep it for `rankscope "
    "report`, RANKSCOPE_DESTINATION=console to print it, or OTEL_EXPORTER_OTLP_ENDPOINT to send "
    "it. RANKSCOPE_DESTINATION=null hides this line."
)
# With one of these set, recording nothing was the user's choice.
_CHOICES = (
    "RANKSCOPE_DESTINATION",
    *(f"OTEL_{signal}_EXPORTER" for signal in ("LOGS", "METRICS", "TRACES")),
)
_RANKS = ("RANK", "LOCAL_RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK")
_is_given = False


def _is_first_process() -> bool:
    """Other ranks, and a loader's workers, would only repeat the line."""
    parent = getattr(sys.modules.get("multiprocessing"), "parent_process", lambda: None)()
    is_child = parent is not None or os.getpid() != process.first_pid
    return not is_child and all(os.environ.get(name, "0") == "0" for name in _RANKS)


def give(options: Options) -> None:
    global _is_given
    is_chosen = options.destinations is not None or any(map(os.environ.get, _CHOICES))
    if _is_given or is_chosen or sdk_disabled():
        return
    _is_given = True
    with Guard("giving a hint"):
        if not _is_first_process():
            return
        if type(sys.stderr).__module__.startswith("ipykernel."):  # A notebook's cell.
            print(f"rankscope: {_HINT}", file=sys.stderr)
        elif os.isatty(2):
            say(_HINT)

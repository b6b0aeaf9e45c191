"""Finding the rank and recording the uncaught error of a process that has no supervisor."""

import os
import sys
import time
import traceback
from typing import Any

from rankscope._base import names
from rankscope._base.errors import Guard, describe
from rankscope._base.interpreter import exceptions, patching
from rankscope._base.job import identity, launch
from rankscope._base.records import ERROR
from rankscope._base.state import process
from rankscope._telemetry.state import running


def follow() -> None:
    if not _is_unwatched():
        return
    if _on_exit not in process.on_exit:
        process.on_exit.append(_on_exit)
    if launch.spawn_index() is not None:
        patching.observe(traceback, "format_exc", before=_on_format)
    find_group()


def _is_unwatched() -> bool:
    return identity.assignment() is None and identity.process_kind() == "child"


def find_group(pace: object = None) -> None:
    """Learn the rank from torch's process group: `mp.spawn` and Lightning set no `RANK`."""
    c10d: Any = sys.modules.get("torch.distributed.distributed_c10d")
    if process.group is None and hasattr(c10d, "new_group") and _is_unwatched():
        with Guard("finding this process's rank"):
            if "TORCHELASTIC_RUN_ID" not in os.environ:
                patching.observe(c10d, "_update_default_pg", before=_on_group)
                _on_group(c10d._world.default_pg)


def _on_group(group: Any) -> None:
    if group is None or process.group is not None:
        return
    process.group = (group.rank(), group.size())
    if running.pipeline and _is_unwatched():
        running.pipeline.find_place()


def _on_format(*args: Any, **kwargs: Any) -> None:
    """Record the error that `mp.spawn` has caught, as it formats the traceback."""
    error = sys.exc_info()[1]
    if error and error.__traceback__ and launch.is_spawn_entry(error.__traceback__.tb_frame):
        _record(error)


def _on_exit(fatal_signal: int | None) -> None:
    if not (fatal_signal or hasattr(sys, "ps1")) and (error := getattr(sys, "last_value", None)):
        _record(error)


def _record(error: BaseException) -> None:
    pipeline = running.active
    if pipeline and _is_unwatched() and names.RANK in pipeline.identity.attributes:
        body, facts = pipeline.cleaner.text(describe(error)), exceptions.attributes(error)
        pipeline.send_event(
            names.WORKER_EXCEPTION, time.time_ns(), ERROR, body, pipeline.cleaner.attributes(facts)
        )

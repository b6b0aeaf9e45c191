"""Reading a recorded run from Python. It needs neither torch nor pandas."""

import math
import os
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain
from typing import Any

from rankscope._base.records import SEVERITY_TEXT
from rankscope._cli import CommandError
from rankscope._cli.choice import Choice
from rankscope._report.logs.entries import LogFilter
from rankscope._report.logs.ordering import MergedLog
from rankscope._report.reading.directories import NoJournal
from rankscope._report.report import outline
from rankscope._report.rows import metrics, steps

__all__ = ["Run", "read_run"]

_Path = str | os.PathLike[str]


class Run:
    """One job, over all its nodes and attempts. Each method reads the journal as it is then."""

    def __init__(self, choice: Choice) -> None:
        self._choice = choice
        self.name = choice.run.name
        """The job's id, or else the name of its folder."""

    def __repr__(self) -> str:
        return f"<Run {self.name} in {', '.join(self._choice.run.directories)}>"

    @cached_property
    def findings(self) -> list[dict[str, Any]]:
        """As in `rankscope report --json`. They are read at first use."""
        report = outline(self._choice.again())
        worlds = (report, *report.worlds) if report else ()
        return [finding.public_fields() for world in worlds for finding in world.findings]

    def metrics(self, name: str | None = None) -> Iterator[dict[str, Any]]:
        """Each value: `name`, `value`, `step`, `rank`, `attempt`, `time`, and its attributes."""
        if name is not None and not isinstance(name, str):
            raise TypeError(f"expected a metric's name, not {name!r}")
        blocks = metrics.blocks(self._choice.again(), name)
        return chain.from_iterable(block.rows() for block in blocks)

    def steps(self) -> Iterator[dict[str, Any]]:
        """Each step of each rank: its duration, its phases, and the mean of each gauge in it."""
        return steps.rows(self._choice.again())

    def logs(self) -> Iterator[dict[str, Any]]:
        """What `rankscope logs` prints: `time`, `attempt`, `rank`, `host`, `level` and `text`."""
        log = MergedLog(LogFilter())
        for entry in chain(log.read(self._choice.again()), log.release(math.inf)):
            yield {
                "time": entry.time,
                "attempt": entry.attempt,
                "rank": entry.rank,
                "host": entry.host,
                "level": SEVERITY_TEXT.get(entry.severity, ""),
                "text": entry.text,
            }


def read_run(path: _Path | Sequence[_Path] | None = None, *, job: str | None = None) -> Run:
    """Open the newest run in a folder, or in the folders of a job's nodes, or the one with this id.

    The default folder is `RANKSCOPE_DIR`, or else `./rankscope-runs`.

    Raises:
        FileNotFoundError: if there is no such run.
    """
    paths = [] if path is None else [path] if isinstance(path, str | os.PathLike) else path
    try:
        return Run(Choice([os.path.expanduser(each) for each in paths], job and str(job)))
    except (CommandError, NoJournal) as error:
        raise FileNotFoundError(str(error)) from None

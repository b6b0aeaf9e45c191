"""Lines and tables that fit a terminal. The job's text is escaped, and never read as markup."""

import sys
from collections.abc import Sequence
from typing import NamedTuple

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from rankscope._base.text import printable
from rankscope._report.report import Report

# Output to a pipe is not cut to a width, so that `grep` finds whole names.
_PIPE_WIDTH = 10_000
_GAP = 2
_STATUS_STYLES = {
    **dict.fromkeys(("succeeded", "finished"), "green"),
    **dict.fromkeys(("running", "starting"), "blue"),
    **dict.fromkeys(("failed", "lost", "hung"), "bold red"),
    "unwatched": "",
}


class Cell(NamedTuple):
    text: str
    style: str = ""


class _Console(Console):
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError  # rich would exit with status 1.


def console() -> Console:
    return _Console(highlight=False, width=None if sys.stdout.isatty() else _PIPE_WIDTH)


def line(text: str = "", style: str = "") -> Text:
    return Text(printable(text.expandtabs()), style)


def status_style(status: str) -> str:
    return _STATUS_STYLES.get(status, "yellow")


def headline(report: Report) -> str:
    """Sum up a run in one line. The last attempt's trouble comes before that of earlier ones."""
    last = report.attempts[-1] if report.attempts else None
    if last and last.has_news:
        return last.summary
    has_verdict = report.attempts or report.findings or report.command
    return report.headlines[0].text if has_verdict and report.headlines else ""


def grid(
    columns: Sequence[str],
    rows: Sequence[Sequence[Cell | str]],
    width: int,
    dropped: Sequence[str] = (),
    least_last: int | None = None,
) -> Text:
    """Lay out a table with one line for each row. Columns that start with `>` hold numbers.

    Empty columns are left out, and then those in `dropped`, in that order, until the rest fit.
    With `least_last`, the last column may be cut, down to so many characters.
    """
    titles = [column.lstrip(">") for column in columns]
    cells = [[Cell(title, "dim") for title in titles]] + [
        [
            Cell(printable(c)) if isinstance(c, str) else Cell(printable(c.text), c.style)
            for c in row
        ]
        for row in rows
    ]
    widths = {
        index: max(cell_len(row[index].text) for row in cells)
        for index in range(len(columns))
        if any(row[index].text for row in cells[1:])
    }
    if least_last and (last := len(columns) - 1) in widths:
        widths[last] = min(widths[last], least_last)
    for title in dropped:
        if sum(widths.values()) + _GAP * (len(widths) - 1) > width:
            widths.pop(titles.index(title), None)
    lines = []
    for row in cells:
        text = Text()
        for index, room in widths.items():
            padding = " " * (room - cell_len(row[index].text))
            before, after = (padding, "") if columns[index].startswith(">") else ("", padding)
            text.append(before).append(*row[index]).append(after + " " * _GAP)
        text.rstrip()
        text.truncate(width, overflow="ellipsis")
        lines.append(text)
    return Text("\n", no_wrap=True).join(lines)

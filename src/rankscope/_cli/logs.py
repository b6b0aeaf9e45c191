"""`rankscope logs`: a job's lines and events, the message last on each line."""

import math
import sys
import time
from argparse import Namespace
from collections.abc import Collection, Iterable
from functools import lru_cache

from rankscope._base.records import ERROR, SEVERITY_TEXT, WARN
from rankscope._base.text import printable, rank_list
from rankscope._cli import choice
from rankscope._report import screen
from rankscope._report.logs.entries import LogEntry, LogFilter
from rankscope._report.logs.folding import Fold, Folding
from rankscope._report.logs.ordering import WRITTEN_WITHIN_S, MergedLog

_POLL_S = 0.25


@lru_cache(maxsize=4)
def _second(moment: int) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(moment))


class _Printer:
    def __init__(self, merges: bool) -> None:
        self.count = 0
        self._folding = Folding() if merges else None
        terminal = screen.console()
        self._has_colour = terminal.color_system is not None and not terminal.no_color

    def show(self, entries: Iterable[LogEntry]) -> None:
        for entry in entries:
            if self._folding:
                self._show_folds(self._folding.add(entry))
            else:
                self._write(entry, () if entry.rank is None else (entry.rank,), entry.text)

    def flush(self, until: float) -> None:
        self._show_folds(self._folding.release(until) if self._folding else ())
        sys.stdout.flush()

    def _show_folds(self, folds: Iterable[Fold]) -> None:
        for fold in folds:
            self._write(fold.first, fold.ranks, fold.text)

    def _write(self, entry: LogEntry, ranks: Collection[int], text: str) -> None:
        """Write directly, since rich takes a hundred times as long for each line."""
        if len(ranks) > 1:
            who = "r" + rank_list(list(ranks)).partition(" ")[2].replace(" ", "")
        else:
            who = next((f"r{rank}" for rank in ranks), printable(entry.host) or "-")
        second, millisecond = divmod(entry.time_ns // 10**6, 1000)
        attempt = "- " if entry.attempt is None else f"a{entry.attempt}"
        level = SEVERITY_TEXT.get(entry.severity) or "-"
        prefix = f"{_second(second)}.{millisecond:03} {attempt} {who:<5} {level:<5}"
        if self._has_colour:
            colour = 31 if entry.severity >= ERROR else 33 if entry.severity >= WARN else 2
            prefix = f"\x1b[{colour}m{prefix}\x1b[0m"
        for line in text.split("\n"):
            shown = line if line.isprintable() else printable(line.expandtabs())
            sys.stdout.write(f"{prefix} {shown}\n")
        self.count += 1


def main(arguments: Namespace) -> int:
    chosen = choice.Choice(arguments.directories, arguments.job, arguments.role)
    wanted = LogFilter(arguments.rank, arguments.attempt, arguments.level, arguments.grep)
    log, printer, run = MergedLog(wanted), _Printer(arguments.merge), chosen.run
    if run.beside and arguments.role is None:
        roles = ", ".join(sorted({world.origin.role for world in run.beside} - {""}))
        choice.note(f"rankscope logs: --role shows the job's other worlds: {roles}")
    while arguments.follow and run.is_alive():
        began = time.time()
        printer.show(log.read(run))
        printer.show(log.release(math.inf))
        printer.flush(began - WRITTEN_WITHIN_S)
        time.sleep(_POLL_S + min(time.time() - began, 2.0))
        run = chosen.again()
    printer.show(log.read(chosen.again() if arguments.follow else run))
    printer.show(log.release(math.inf))
    printer.flush(math.inf)
    if not printer.count:
        what = "has no line or event" if wanted == LogFilter() else "has nothing that matches"
        choice.note(f"rankscope logs: job {run.name} {what}")
    return 0

"""`rankscope report`: what happened."""

import json
import sys
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from rankscope._base.text import printable
from rankscope._cli import CommandError
from rankscope._cli.choice import Choice
from rankscope._report.reading.processes import Process
from rankscope._report.report import Report, whole_report

_MAX_WORLDS = 4


def main(arguments: Namespace) -> int:
    run = Choice(arguments.directories, arguments.job, arguments.role).run
    if not (processes := run.processes()):
        raise CommandError(f"no readable record in {', '.join(run.directories)}")
    report = whole_report(run, processes, every_rank=arguments.json)
    try:
        _show(report, arguments.json)
    finally:  # The page is slower, so it comes second. It is written even if stdout was closed.
        if arguments.html:
            write_page(report, processes, arguments.html)
    return 0


def write_page(report: Report, processes: Sequence[Process], path: str) -> None:
    from rankscope._report import page

    Path(path).write_text(page.render(report, processes), "utf-8")
    print(f"\nwrote {printable(path)}", file=sys.stderr)


def _show(report: Report, as_json: bool) -> None:
    if as_json:
        print(json.dumps(report.to_plain(), indent=2), flush=True)
    else:
        from rankscope._report import terminal

        terminal.show(report)
        for world in report.worlds[:_MAX_WORLDS]:
            print(flush=True)
            terminal.show(replace(world, roles=[]))

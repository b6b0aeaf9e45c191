"""`rankscope report`: what happened."""

import json
import sys
from argparse import Namespace
from pathlib import Path

from rankscope._base.text import printable
from rankscope._cli import CommandError
from rankscope._cli.choice import Choice
from rankscope._report.report import Report, build_report


def main(arguments: Namespace) -> int:
    run = Choice(arguments.directories, arguments.job).run
    if not (processes := run.processes()):
        raise CommandError(f"no readable record in {', '.join(run.directories)}")
    report = build_report(run.job_id, processes, every_rank=arguments.json)
    try:
        _show(report, arguments.json)
    finally:  # The page comes second, as it takes longer, and also if a pipe was closed early.
        if arguments.html:
            from rankscope._report import page

            Path(arguments.html).write_text(page.render(report, processes), "utf-8")
            print(f"\nwrote {printable(arguments.html)}", file=sys.stderr)
    return 0


def _show(report: Report, as_json: bool) -> None:
    if as_json:
        print(json.dumps(report.to_plain(), indent=2), flush=True)
    else:
        from rankscope._report import terminal

        terminal.show(report)

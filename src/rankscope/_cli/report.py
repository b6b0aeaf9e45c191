"""`rankscope report`: what happened."""

import dataclasses
import json
import sys
from argparse import Namespace
from pathlib import Path

from rankscope._base.text import printable
from rankscope._cli import CommandError, choice
from rankscope._report.report import Report, build_report
from rankscope._report.sources import find_jobs


def main(arguments: Namespace) -> int:
    directories, wanted = choice.narrow(arguments.directories, arguments.job)
    jobs = find_jobs(directories)
    if not jobs:
        raise CommandError(f"no readable record in {', '.join(directories)}")
    named = [job_id for job_id in jobs if job_id]
    if wanted and wanted not in jobs:
        raise CommandError(f"no job {wanted!r} here; there is {', '.join(named[-20:])}")
    # A node that still waits for its first rendezvous belongs to a job that is running.
    waiting = [process for process in jobs.get(None, ()) if process.alive]
    job_id = wanted or (named[-1] if named else None)
    processes = jobs[job_id]
    if waiting and job_id and not wanted:
        running = any(process.alive for process in processes)
        job_id, processes = (job_id, processes + waiting) if running else (None, waiting)
    if len(named) > 1 and not wanted:
        others = ", ".join(other for other in named[-6:] if other != job_id)
        print(printable(f"This is the newest job. With --job: {others}"), file=sys.stderr)
    report = build_report(job_id, processes, every_rank=arguments.json)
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
        print(json.dumps(dataclasses.asdict(report), indent=2), flush=True)
    else:
        from rankscope._report import terminal

        terminal.show(report)

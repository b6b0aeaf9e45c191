"""`rankscope runs`: the runs under a folder, and pruning the old ones."""

import json
import os
import re
import shutil
import time
from argparse import Namespace
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from rankscope._base.settings import endpoint_in_environment
from rankscope._base.text import plural, printable, seconds, size
from rankscope._cli import CommandError, choice
from rankscope._export.journal import pruning
from rankscope._export.journal.directories import CHECKPOINT_INDEX, root_of
from rankscope._launchers.command.rendezvous import remove_task_files
from rankscope._report import hosts, screen
from rankscope._report.reading.runs import Run, RunFinder
from rankscope._report.report import Report, outline
from rankscope._report.tables import clock

_DAY_S = 86_400


class RunSummary(NamedTuple):
    """Its fields are the keys of `runs --json`."""

    job_id: str | None
    status: str
    started_at: float
    duration_s: float
    world_size: int | None
    size_bytes: int
    headline: str
    command: str
    directories: list[str]
    launches: int
    blamed_hosts: list[str]
    """Those that this run blames, of the hosts that are blamed again and again."""


def _summarize(run: Run, report: Report | None, suspects: Collection[str]) -> RunSummary:
    used = run.disk_usage()
    if report is None:
        status = "starting" if run.is_alive() else "unreadable"
    else:
        status = report.status or "unwatched"
    started_at = run.started_at or used.modified_at
    return RunSummary(
        run.job_id,
        status,
        started_at,
        (report and report.duration_s) or max(run.last_record_at() - started_at, 0),
        report.attempts[-1].world_size if report and report.attempts else None,
        used.size,
        screen.headline(report) if report else "",
        report.command if report else "",
        run.directories,
        len(report.launches) if report else 0,
        sorted({h for f in (report.findings if report else ()) for h in f.hosts if h in suspects}),
    )


def _list(runs: Sequence[Run], as_json: bool) -> None:
    reports = [outline(run) for run in runs]
    blamed = hosts.repeatedly_blamed(filter(None, reports))
    suspects = {each.host for each in blamed}
    found = [_summarize(*each, suspects) for each in zip(runs, reports, strict=True)]
    if as_json:
        print(json.dumps([each._asdict() for each in found], indent=2))
        return
    rows = [
        [
            run.name,
            screen.Cell(each.status, screen.status_style(each.status)),
            clock(each.started_at)[:-3],
            seconds(round(each.duration_s, 1)) if each.duration_s >= 0.05 else "0 s",
            f"{each.world_size:,}" if each.world_size else "",
            size(each.size_bytes),
            each.headline or screen.Cell(each.command, "dim"),
        ]
        for run, each in zip(runs, found, strict=True)
    ]
    columns = ("job", "status", "started", ">ran", ">ranks", ">size", "headline")
    console = screen.console()
    dropped = ("ranks", "started", "size", "ran")
    console.print(screen.grid(columns, rows, console.width, dropped, least_last=24))
    if blamed:
        console.print()
        console.print(screen.line("Hosts blamed again and again", "bold"))
        rows = [
            [
                each.host,
                f"{each.blamed:,} of {each.ran:,}",
                ", ".join(
                    f"{kind.replace('_', ' ')} ({n})" for kind, n in each.kinds.most_common()
                ),
            ]
            for each in blamed
        ]
        console.print(screen.grid(("host", ">jobs", "for"), rows, console.width))
        console.print(
            screen.line('To avoid them: sbatch --exclude="$(rankscope runs --exclude)"', "dim")
        )


def _print_excluded(runs: Sequence[Run]) -> None:
    """Slurm knows a node by its short name. A journal's text must not reach a shell unchecked."""
    blamed = hosts.repeatedly_blamed(filter(None, map(outline, runs)))
    short = (each.host.partition(".")[0] for each in blamed)
    print(",".join(dict.fromkeys(name for name in short if re.fullmatch(r"\w[\w-]*", name))))


def _reason_to_spare(run: Run, roots: Sequence[str], spares_unsent: bool) -> str | None:
    if run.is_alive():
        return "it is running"
    inside = tuple(os.path.join(os.path.realpath(root), "") for root in roots)
    if not all(os.path.join(path, "").startswith(inside) for path in run.directories):
        return "a link leads to it, and it lies elsewhere"
    # If the run had no endpoint and none is set now, nothing waits to be sent.
    if spares_unsent and (endpoint_in_environment() or pruning.was_shipped(run.segments())):
        unsent = sum(pruning.unsent_bytes(folder.streams) for folder in run.all_folders)
        if unsent:
            return f"{size(max(unsent, 2**10))} is unsent; `replay` sends it, --unsent deletes it"
    return None


def _old(runs: Sequence[Run], keep: int | None, days: float | None) -> list[Run]:
    """Return the runs to prune. If both limits are given, a run must be past both."""
    kept = [run for run in runs if not run.is_stub][::-1][: keep or 0]
    before = time.time() - (days or 0) * _DAY_S
    return [
        run
        for run in runs
        if not any(run is each for each in kept)
        and (not days or run.disk_usage().modified_at < before)
    ]


def _prune_meetings(runs: Sequence[Run], removed: Sequence[Run], roots: Sequence[str]) -> None:
    """Remove the folders that `exec` tasks share. They lie beside the journals, at any depth."""
    gone = set[str]().union(*(run.ids for run in removed))
    kept = set[str]().union(*(run.ids for run in runs if not any(run is each for each in removed)))
    gone -= kept
    beside = {Path(path).parent for run in removed for path in run.directories}
    left = (run for run in runs if not any(run is each for each in removed))
    in_use = {root_of(path) for run in left for path in run.directories}
    inside = [Path(root).resolve() for root in roots]
    for root in {*inside, *(each for each in beside if any(map(each.is_relative_to, inside)))}:
        remove_task_files(root, gone, kept)
        if root not in in_use:
            shutil.rmtree(root / CHECKPOINT_INDEX, ignore_errors=True)


def _prune(runs: Sequence[Run], roots: Sequence[str], arguments: Namespace) -> None:
    verb, freed = "would remove" if arguments.dry_run else "removed", 0
    removed: list[Run] = []
    for run in _old(runs, arguments.keep, arguments.older_than):
        if reason := _reason_to_spare(run, roots, not arguments.unsent):
            print(printable(f"spared {run.name}: {reason}"))
            continue
        used = run.disk_usage().size
        for folder in () if arguments.dry_run else run.all_folders:
            pruning.remove_writers(folder.path, folder.streams)
        removed.append(run)
        freed += used
        print(printable(f"{verb} {run.name} ({size(used)})"))
    if not arguments.dry_run:
        _prune_meetings(runs, removed, roots)
        pruning.remove_empty([path for run in runs for path in run.directories], roots)
    print(f"{verb} {len(removed):,} of {plural(len(runs), 'run')}, {size(freed)}")


def main(arguments: Namespace) -> int:
    has_limit = arguments.keep is not None or arguments.older_than is not None
    if arguments.prune and not has_limit:
        raise CommandError("--prune needs --keep N or --older-than DAYS, to say which runs are old")
    if not arguments.prune and (has_limit or arguments.unsent or arguments.dry_run):
        raise CommandError("--keep, --older-than, --unsent and --dry-run go with --prune")
    roots = arguments.directories or [choice.default_root()]
    runs = RunFinder(roots).find()
    if arguments.prune:
        _prune(runs, roots, arguments)
    elif arguments.exclude:
        _print_excluded(runs)
    else:
        _list([run for run in runs if not run.is_stub] or runs, arguments.json)
    return 0

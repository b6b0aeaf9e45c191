"""`rankscope explain`: the verdict on a job that ran without rankscope."""

import json
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rankscope._base.masking.masker import Masker
from rankscope._base.settings import Options, secret_patterns
from rankscope._base.text import printable, rank_list
from rankscope._cli import CommandError
from rankscope._explain import Unreadable
from rankscope._explain.explanation import Explainer, Explanation
from rankscope._explain.reader import ReadLine
from rankscope._model.finding import Finding
from rankscope._supervisor import own_signatures

_BAR_AFTER_S = 0.5
_ATTEMPTS_SHOWN = 5


def main(arguments: Namespace) -> int:
    try:
        own_signatures.load()
    except own_signatures.BadSignatures as problem:
        raise CommandError(str(problem)) from None
    masker = Masker(secret_patterns(Options()))
    if not (arguments.journal or arguments.html):
        _print(_explain(arguments.paths, masker), arguments)
        return 0
    from rankscope._explain.journal import JournalWriter

    with tempfile.TemporaryDirectory() as scratch:  # The page is made from a journal.
        writer = JournalWriter(arguments.journal or scratch, masker)
        found = _explain(arguments.paths, masker, writer.add_line, bool(arguments.journal))
        writer.finish(found, masker.command(["rankscope", "explain", *arguments.paths]))
        _print(found, arguments)
        if arguments.journal:
            print(f"wrote a journal in {printable(writer.directory)}", file=sys.stderr)
        if arguments.html:
            _write_page(writer.directory, arguments.html)
    return 0


def _explain(
    paths: list[str],
    masker: Masker,
    on_line: Callable[[ReadLine], None] | None = None,
    reads_all: bool = False,
) -> Explanation:
    try:
        with _progress_bar() as advance:
            return Explainer(masker, advance, on_line, reads_all).explain(paths)
    except Unreadable as problem:
        raise CommandError(str(problem)) from None


def _write_page(journal: str, path: str) -> None:
    from rankscope._cli.choice import Choice
    from rankscope._cli.report import write_page
    from rankscope._report.report import build_report

    run = Choice([journal], None).run
    write_page(build_report(run.job_id, processes := run.processes()), processes, path)


def _print(found: Explanation, arguments: Namespace) -> None:
    if arguments.json:
        findings = [finding.public_fields() for finding in found.findings]
        fields = {"status": found.status, "headlines": found.headlines, "findings": findings}
        print(json.dumps(fields, indent=2), flush=True)
    else:
        _show(found)


@contextmanager
def _progress_bar() -> Iterator[Callable[[int, int], None]]:
    """It appears on a terminal, once reading has taken a noticeable time."""
    from rich.console import Console
    from rich.progress import Progress

    bar = Progress(console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty())
    task, due = bar.add_task("reading"), time.monotonic() + _BAR_AFTER_S

    def advance(done: int, total: int) -> None:
        bar.update(task, completed=done, total=total)
        if time.monotonic() >= due and not bar.disable:
            bar.start()

    try:
        yield advance
    finally:
        if bar.live.is_started:
            bar.stop()


def _show(found: Explanation) -> None:
    from rankscope._report.screen import console, line, status_style

    out = console()

    def say(text: str = "", style: str = "") -> None:
        out.print(line(text, style), soft_wrap=True)

    def show_finding(finding: Finding) -> None:
        if finding.ranks:
            doubt = "" if finding.certain else " (likely, not proven)"
            say(f"  To blame: {rank_list(finding.ranks)}{doubt}")
        say(f"  What to do: {finding.advice}")
        for cited in finding.citations:
            say(f"  {cited.file}{f':{cited.line}' * bool(cited.line)}: {cited.text}", "dim")

    if earlier := len(found.attempts[:-_ATTEMPTS_SHOWN]):
        say(f"{earlier} earlier attempts are left out, which --json lists\n", "dim")
    for attempt in found.attempts[-_ATTEMPTS_SHOWN:]:
        verdict = attempt.verdict
        label = f"attempt {attempt.number} " * (len(found.attempts) > 1)
        status = line(f"{label}{verdict.status}: ", status_style(verdict.status))
        out.print(status + line(verdict.summary, "bold"), soft_wrap=True)
        for finding in verdict.findings:
            if finding is verdict.cause or not verdict.tells_of(finding):
                if finding is not verdict.cause:
                    say(f"{finding.kind.replace('_', ' ')}: {finding.summary}", "yellow")
                show_finding(finding)
    for note in found.notes:
        say(note, "yellow")

"""`rankscope explain`: the verdict on a job that ran without rankscope."""

import json
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rankscope._base.masking.masker import Masker
from rankscope._base.text import rank_list
from rankscope._cli import CommandError
from rankscope._explain import Unreadable
from rankscope._explain.explanation import Explainer, Explanation
from rankscope._model.finding import Finding

_BAR_AFTER_S = 0.5
_ATTEMPTS_SHOWN = 5


def main(arguments: Namespace) -> int:
    try:
        with _progress_bar() as advance:
            found = Explainer(Masker(), advance).explain(arguments.paths)
    except Unreadable as problem:
        raise CommandError(str(problem)) from None
    if arguments.json:
        findings = [finding.public_fields() for finding in found.findings]
        fields = {"status": found.status, "headlines": found.headlines, "findings": findings}
        print(json.dumps(fields, indent=2), flush=True)
    else:
        _show(found)
    return 0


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

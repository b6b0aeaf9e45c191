"""`rankscope compare`: what changed between two runs."""

import dataclasses
import json
from argparse import Namespace
from collections.abc import Sequence

from rankscope._cli import CommandError, choice
from rankscope._report import screen, tables
from rankscope._report.comparison import changes
from rankscope._report.comparison.changes import Change
from rankscope._report.comparison.profile import Profile, profile
from rankscope._report.reading.runs import Run, RunFinder
from rankscope._report.screen import Cell, line

_MAX_HEADLINES, _MAX_FUNCTIONS = 8, 15
_STYLES = {"worse": "bold red", "better": "bold green"}
_NO_CHANGE = "Nothing that was measured differs by more than noise."
_NOTHING = "the runs have no measurement in common, or too few values of it"


def _pair(a: str | None, b: str | None) -> tuple[Run, Run]:
    if a and b:
        return choice.Choice([a]).run, choice.Choice([b]).run
    root = choice.default_root()
    runs = [run for run in RunFinder([root]).find() if run.job_id and not run.is_stub]
    first = choice.Choice([a]).run if a else next(iter(runs[-2:]), None)
    if first is None or not runs or first.job_id == runs[-1].job_id:
        raise CommandError(f"no second run in {root} to compare with; name both runs")
    return first, runs[-1]


def _rows(found: Sequence[Change]) -> tuple[list[list[Cell | str]], int]:
    functions = [each for each in found if each.kind == "function"]
    functions.sort(key=lambda each: (each.verdict not in _STYLES, -each.impact))
    left_out = {each.name for each in functions[_MAX_FUNCTIONS:]}
    rows: list[list[Cell | str]] = []
    for each in found:
        if each.kind == "function" and each.name in left_out:
            continue
        verdict: str = each.verdict
        if verdict == "unknown":
            verdict = (
                "only in B" if each.a is None else "only in A" if each.b is None else "too few"
            )
        label = {"phase": f"  {each.name}", "function": f"{each.name[-60:]}()"}.get(each.kind)
        style = _STYLES.get(each.verdict, "")
        values = (each.shown(each.a), each.shown(each.b), Cell(each.percent, style))
        noise = Cell("" if each.noise is None else each.shown(each.noise), "dim")
        rows.append([label or each.name, *values, noise, Cell(verdict, style or "dim")])
    return rows, len(left_out)


def _show(a: Profile, b: Profile, found: Sequence[Change], headlines: Sequence[str]) -> None:
    console = screen.console()

    def say(text: str = "", style: str = "") -> None:
        console.print(line(text, style), soft_wrap=True)

    is_known = any(each.verdict != "unknown" for each in found)
    for text in headlines[:_MAX_HEADLINES] or [
        _NO_CHANGE if is_known else f"Not known: {_NOTHING}."
    ]:
        say(text, "bold")
    say()
    for label, run in (("A", a), ("B", b)):
        say(f"{label}  job {run.name}, {tables.overview(run.report)}", "dim")
    for key, pair in changes.differences(a, b).items():
        first, second = (value or "not known" for value in pair)
        is_long = len(key + first + second) > 70
        for text in [f"{key}:", f"  A  {first}", f"  B  {second}"] * is_long:
            say(text)
        if not is_long:
            say(f"{key}: {first} in A, {second} in B")
    rows, left_out = _rows(found)
    if rows:
        say()
        columns = ("", ">A", ">B", ">change", ">noise", "verdict")
        console.print(screen.grid(columns, rows, console.width, ("noise", "verdict")))
    if left_out:
        say(f"and {left_out} more functions, which --json lists", "dim")


def main(arguments: Namespace) -> int:
    a, b = map(profile, _pair(arguments.a, arguments.b))
    found, limit = changes.changes(a, b), arguments.fail_above
    headlines = changes.headlines(a, b, found)
    worse = [] if limit is None else changes.regressions(a, b, found, limit / 100)
    if arguments.json:
        result = {
            "headlines": headlines,
            "a": {"job_id": a.report.job_id, **a.facts},
            "b": {"job_id": b.report.job_id, **b.facts},
            "differences": list(changes.differences(a, b)),
            "changes": [dataclasses.asdict(each) for each in found],
            "regressions": worse,
        }
        print(json.dumps(result, indent=2))
    else:
        _show(a, b, found, headlines)
    is_timed = any(c.verdict != "unknown" and c.unit == "s" for c in found)
    if limit is not None and not (worse or is_timed):  # A limit must not pass unchecked.
        raise CommandError("cannot tell whether B is slower: both need steps, or a timed function")
    for text in worse:
        choice.note(f"rankscope compare: past the limit of {limit:g}%: {text}")
    return 1 if worse else 0

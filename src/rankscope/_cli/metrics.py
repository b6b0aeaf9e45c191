"""`rankscope metrics`: a job's recorded values, one a row."""

import json
import math
import re
import sys
import time
from argparse import Namespace
from collections.abc import Iterable, Iterator
from difflib import get_close_matches

from rankscope._base.text import printable
from rankscope._cli import CommandError
from rankscope._cli.choice import Choice, note
from rankscope._report.rows.metrics import FIELDS, Block, blocks

# A spreadsheet runs a cell that starts so, also after blanks, or in the wide forms of these signs.
_FORMULA = re.compile(r"[\s\x00-\x1f]*[-=+@\uff0d\uff1d\uff0b\uff20]|[\t\r\n]")
_NEEDS_QUOTES = re.compile(r'[,;"\t\r\n]')
_NAMES_SHOWN = 30


def _cell(value: object) -> str:
    if not isinstance(value, str):
        return "" if value is None else str(value)
    text = f"'{value}" if _FORMULA.match(value) else value
    text = printable(text) if sys.stdout.isatty() else text
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text


def _csv(found: Iterable[Block], extra: list[str]) -> Iterator[str]:
    """The `csv` module would quote the same name and attributes anew for each row."""
    yield ",".join(map(_cell, [*FIELDS, *extra])) + "\n"
    for chunk, rank, attempt, fields in found:
        name, place = _cell(chunk.name), f"{_cell(rank)},{_cell(attempt)}"
        rest = "".join(f",{_cell(fields.get(key))}" for key in extra)
        yield "".join(
            f"{name},{value!r},{_cell(step)},{place},{at:.6f},{_cell(trial)}{rest}\n"
            for value, step, at, trial in zip(
                chunk.values, chunk.steps, chunk.times, chunk.trials, strict=True
            )
        )


def _json(found: Iterable[Block]) -> Iterator[str]:
    """JSON has no NaN or infinity, so such a value is text, as in `report --json`."""
    before = "[\n"
    for block in found:
        rows = [
            row if math.isfinite(row["value"]) else row | {"value": str(row["value"])}
            for row in block.rows()
        ]
        yield before + ",\n".join(map(json.dumps, rows))
        before = ",\n"
    yield "[]\n" if before == "[\n" else "\n]\n"


def _table(found: Iterable[Block]) -> Iterator[str]:
    yield f"{'time':<19} {'attempt':>7} {'rank':>5} {'step':>9} {'value':>14}  name\n"
    second, shown = -1, ""
    for chunk, rank, attempt, fields in found:
        name = printable(" ".join([chunk.name, *(f"{k}={v}" for k, v in fields.items())]))
        place, lines = f"{_cell(attempt) or '-':>7} {_cell(rank) or '-':>5}", []
        for value, step, at, trial in zip(
            chunk.values, chunk.steps, chunk.times, chunk.trials, strict=True
        ):
            if int(at) != second:
                second, shown = int(at), time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(at))
            label = f"{name} trial={trial}" if trial else name
            lines.append(f"{shown} {place} {_cell(step) or '-':>9} {value:>14.8g}  {label}\n")
        yield "".join(lines)


def _unknown(name: str, known: list[str]) -> str:
    close = get_close_matches(name, known) + [each for each in known if name in each]
    shown = list(dict.fromkeys(close or known))[:_NAMES_SHOWN]
    return (
        f"no metric {name!r}; {'similar are' if close else 'there is'} {', '.join(shown) or 'none'}"
    )


def main(arguments: Namespace) -> int:
    run, name = Choice(arguments.directories, arguments.job, arguments.role).run, arguments.name
    run = run.worlds[0] if arguments.role else run
    if next(blocks(run, name), None) is None:
        if name is not None:
            raise CommandError(_unknown(name, sorted({b.chunk.name for b in blocks(run, None)})))
        note(f"rankscope metrics: job {run.name} has recorded no value")
    found = blocks(run, name)
    if arguments.csv:  # The header needs every attribute, so the journal is read twice.
        text = _csv(found, list({key: None for block in blocks(run, name) for key in block.extra}))
    else:
        text = _json(found) if arguments.json else _table(found)
    sys.stdout.writelines(text)
    return 0

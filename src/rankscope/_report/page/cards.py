"""Each finding with its evidence. What is shown follows from its details, not from its kind."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeGuard

from rankscope._base import names
from rankscope._base.text import plural, rank_list, size
from rankscope._base.values import shorten
from rankscope._model import codec
from rankscope._model.finding import Finding, Quantity, Waits
from rankscope._report import periods, tables, tracebacks
from rankscope._report.page import ranks
from rankscope._report.page.curves import Curve
from rankscope._report.report import Report

_MAX_CARDS = 20
_MAX_CHARTS = 2
_MAX_STACKS = 8
_MAX_ROWS = 16
_MAX_EXCERPT = 6_000
# Fields of a finding's details that are internal, or that another part of its card shows.
_LEFT_OUT = (
    *("waits", "stacks", "cause", "detail", "location", "idle_s", "since", "cost_s", "step"),
    *("finite_at", "comparison", "tally", "measured_on", "hotspot", "rank_ranges"),
)
# The charts that can show each quantity, the best first: by rank, and then over time.
_MEASURES: dict[Quantity | None, tuple[str, ...]] = {
    "own_time": (ranks.OWN_WORK,),
    "memory": (names.WORKER_MEMORY,),
    "waiting": (ranks.WAITED, names.STEPS),
    "failure_time": (ranks.TROUBLE,),
}
_CURVES: dict[Quantity | None, tuple[str, ...]] = {
    "own_time": (names.COLLECTIVE_LAG, names.WAITING_DURATION),
    "memory": (names.WORKER_MEMORY, names.MEMORY),
    "waiting": (names.STEPS,),
    "step_time": (names.STEP_DURATION,),
    "loss": (names.LOSS,),
    "data_time": (ranks.phase_curve("data"),),
}


class Fact(NamedTuple):
    label: str
    text: str


class Chart(NamedTuple):
    kind: Literal["measure", "curve"]
    """A measure has one number for each rank. A curve has a line over time."""
    key: str


class Excerpt(NamedTuple):
    what: str
    """`Traceback`, `Last output` or `Stack`."""
    whose: str
    remark: str
    parts: list[tracebacks.TextPart]
    is_blamed: bool


@dataclass
class Card:
    number: int
    finding: Finding
    period: periods.Period
    title: str
    verb: str
    course: str
    facts: list[Fact]
    waits: tables.Table
    tables: list[tables.Table]
    excerpts: list[Excerpt]
    charts: list[Chart]


def _title(finding: Finding) -> str:
    kind, blamed, hosts = finding.kind.replace("_", " "), finding.ranks, finding.hosts
    kind = re.sub(r"\bgpu\b", "GPU", kind[:1].upper() + kind[1:], flags=re.IGNORECASE)
    if not blamed:
        return kind
    doubt = "" if finding.certain else "probably "
    host = f" on {hosts[0]}" if len(hosts) == 1 else ""
    return f"{kind}: {doubt}{rank_list(blamed, 4)}{host}"


def _fact(key: str, value: object) -> Fact:
    """Format one field of a finding's details. The field's name gives its unit, as in `lag_s`."""
    label = key.removesuffix("_bytes").replace("_", " ")
    if isinstance(value, bool) or not isinstance(value, int | float):
        return Fact(label, shorten(value if isinstance(value, str) else json.dumps(value), 300))
    if "bytes" in key:
        return Fact(label, size(value))
    if key.endswith("_s"):
        return Fact(label.removesuffix(" s"), tables.number(value, "s"))
    return Fact(label, f"{value:.0%}" if key.endswith("share") else tables.number(value))


def _other_fields(evidence: dict[str, object], prefix: str = "") -> Iterator[tuple[str, object]]:
    for key, value in evidence.items():
        if key in _LEFT_OUT or value is False or value in (None, "", []):
            continue
        if isinstance(value, dict):
            yield from _other_fields(value, f"{prefix}{key} ")
        else:
            yield prefix + key, value


def _is_table(value: object) -> TypeGuard[list[dict[str, object]]]:
    return isinstance(value, list) and bool(value) and all(isinstance(r, dict) for r in value)


def _table(key: str, rows: list[dict[str, object]]) -> tables.Table:
    columns = [name for name in rows[0] if name not in _LEFT_OUT]
    cells = [[_fact(name, row.get(name, "")).text for name in columns] for row in rows[:_MAX_ROWS]]
    headings = [_fact(name, rows[0][name]).label for name in columns]
    return tables.Table(key.replace("_", " "), headings, cells, len(rows) - len(cells))


def _excerpt(what: str, whose: str, remark: str, text: str, is_blamed: bool) -> Excerpt:
    parts = [part._replace(text=shorten(part.text, _MAX_EXCERPT)) for part in tracebacks.fold(text)]
    return Excerpt(what, whose, remark, parts, is_blamed)


def _excerpts(finding: Finding, report: Report) -> Iterator[Excerpt]:
    attempt = periods.attempt_of(finding, report)
    stacks = waits.stacks if (waits := finding.details_as(Waits)) else []
    worker = attempt and finding.severity == "error" and tables.to_look_at(attempt, finding.ranks)
    if worker and (text := worker.traceback or ("" if stacks else worker.output)):
        what = "Traceback" if worker.traceback else "Last output"
        memory = f"using {size(worker.memory_bytes)}" if worker.memory_bytes else ""
        yield _excerpt(what, f"rank {worker.rank}", memory, text, True)
    if cited := [f"{each.file}:{each.line}: {each.text}" for each in finding.citations]:
        yield Excerpt(
            "Lines", "the job's own files", "", [tracebacks.TextPart("\n".join(cited))], True
        )
    for group in stacks[:_MAX_STACKS]:
        place = "waits in" if group.waiting else "last collective:"
        remark = f"{place} {group.last_collective}" if group.last_collective else ""
        text = group.stack or f"no stack: {group.condition}"
        is_blamed = tables.is_about(group, finding)
        yield _excerpt("Stack", group.ranks, remark, text, is_blamed)


def _by_rank(finding: Finding, measures: Mapping[str, ranks.Measure]) -> list[str]:
    """Return the measures in which the blamed rank stands out.

    A mean over all steps is left out if only some steps were affected, as it would understate that.
    """
    about = finding.details.subject()
    keys = [ranks.function_key(about.function)] if about.function else []
    usual = _MEASURES.get(about.quantity, ())
    keys += [key.replace(ranks.ATTEMPT, str(finding.attempt)) for key in usual]
    keys += [ranks.phase_key(about.phase)] if about.phase else []
    is_throughout = not finding.step and finding.last_step is None
    return [
        key
        for key in keys
        if key in measures
        and measures[key].sets_apart(finding.ranks)
        and (is_throughout or not measures[key].is_mean)
    ]


def _over_time(finding: Finding, curves: Mapping[str, Curve]) -> list[str]:
    """Return the curves that show the finding. Of one metric's, the non-finite are preferred."""
    about = finding.details.subject()
    named = [curve for curve in curves.values() if curve.name == about.metric]
    broken = [c for c in named if any(line.nonfinite for line in c.lines.values())]
    if named:
        return [curve.key for curve in broken or named]
    keys = [*_CURVES.get(about.quantity, ()), ranks.phase_curve(about.phase or "")]
    return [key for key in keys if key in curves]


def _charts(
    finding: Finding, measures: Mapping[str, ranks.Measure], curves: Mapping[str, Curve]
) -> list[Chart]:
    by_rank = [Chart("measure", key) for key in _by_rank(finding, measures)]
    by_time = [Chart("curve", key) for key in _over_time(finding, curves)]
    return list(dict.fromkeys([*by_rank[:1], *by_time[:1], *by_rank, *by_time]))[:_MAX_CHARTS]


def build(
    report: Report, measures: Mapping[str, ranks.Measure], curves: Mapping[str, Curve]
) -> list[Card]:
    """The most severe finding comes first, and among equals that of the latest attempt."""
    ordered = sorted(report.findings, key=tables.severity_order)
    found = []
    for number, finding in enumerate(ordered[:_MAX_CARDS], 1):
        period = periods.period_of(finding, report)
        rest = dict(_other_fields(codec.to_plain(finding.details)))
        facts = [_fact(key, value) for key, value in rest.items() if not _is_table(value)]
        card = Card(
            number,
            finding,
            period,
            _title(finding),
            periods.verb_of(finding, period),
            periods.course_of(finding, period, report),
            facts,
            tables.waits_in(finding),
            [_table(key, value) for key, value in rest.items() if _is_table(value)],
            list(_excerpts(finding, report)),
            _charts(finding, measures, curves),
        )
        found.append(card)
    return found


def notes(report: Report, shown: Sequence[Card]) -> list[str]:
    """Return what the terminal's report says that no card shows."""
    found = [
        text for each in report.headlines if (text := each.rest if each.finding else each.text)
    ]
    if rest := len(report.findings) - len(shown):
        found.append(f"left out: {plural(rest, 'earlier or lesser finding')}, which --json lists")
    return found + tables.omissions(report)

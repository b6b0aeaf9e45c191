"""The report's tables as text, for the terminal and the page. None grows with the ranks."""

import math
import time
from collections.abc import Callable, Container, Sequence
from itertools import groupby
from typing import NamedTuple

from rankscope._base import names
from rankscope._base.text import plural, rank_list, seconds, size
from rankscope._model.finding import Finding, RankRow, Waits
from rankscope._report import periods
from rankscope._report.attempts import AttemptSummary, WorkerSummary
from rankscope._report.reading.measurements import FunctionTiming, LastValue
from rankscope._report.report import Report

MAX_RANKS_LISTED = 8
_MAX_BLAMED_LISTED = 3
_MAX_ATTEMPTS = 20
_MAX_METRICS = 40
_MAX_FINDINGS = 8


class Table(NamedTuple):
    title: str
    columns: Sequence[str]
    """A title that starts with `>` marks a column of numbers, which is aligned right."""
    rows: Sequence[Sequence[str | float]]
    """A number is a time, which the page shows in the reader's zone."""
    omitted: int = 0
    marked: Container[int] = ()
    """The indexes of the rows that are about a blamed rank."""


def clock(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(moment))


def number(value: float, unit: str = "") -> str:
    if unit == "By":
        return size(value)
    if unit == "s" and value >= 0:
        return seconds(value)
    text = f"{value:,}" if isinstance(value, int) else f"{value:.5g}"
    return text if not unit or unit.startswith("{") else f"{text} {unit}"


def extent(report: Report) -> str:
    if not report.attempts:
        return ""
    last = report.attempts[-1]
    parts = [
        f"ran {seconds(report.duration_s)}",
        f"{plural(last.world_size, 'rank')} on {plural(last.nodes, 'node')}",
    ]
    if len(report.attempts) > 1:
        parts.append(plural(len(report.attempts) - 1, "restart"))
    if len(report.launches) > 1:
        parts.append(f"{len(report.launches):,} launches")
    if last.nodes_seen < last.nodes:
        parts.append(f"only {last.nodes_seen} of the nodes' journals are here")
    return ", ".join(parts)


def overview(report: Report) -> str:
    return ", ".join(filter(None, (f"started {clock(report.started_at)}", extent(report))))


def blamed(report: Report) -> list[int]:
    """Return the ranks that findings blame, those of the most severe and latest finding first."""
    ordered = sorted(report.findings, key=severity_order)
    # Each finding's likeliest rank comes before any finding's second.
    ranks = (rank for place in range(3) for f in ordered for rank in f.ranks[place : place + 1])
    return list(dict.fromkeys(ranks))[:MAX_RANKS_LISTED]


def severity_order(finding: Finding) -> tuple[int, int]:
    return ("error", "warning", "info").index(finding.severity), -finding.attempt


def is_about(row: RankRow, finding: Finding) -> bool:
    return not row.numbers.isdisjoint(finding.ranks[:1])


def time_spent(report: Report) -> str:
    """Describe the goodput, and what took the rest of the time. Empty if neither is known."""
    if not report.time:
        return ""
    spent, goodput = report.time.spent_s, report.time.goodput
    parts = ", ".join(
        f"{name} {seconds(spent[name])}"
        for name in sorted(spent, key=lambda name: -spent[name])
        if spent[name] >= 0.005 and (goodput is not None or name != "other")
    )
    return parts if goodput is None else f"goodput {goodput:.0%}: {parts}"


def courses(report: Report) -> list[str]:
    """Say when the last few findings began, and how long they lasted."""
    found = [(each, periods.period_of(each, report)) for each in actionable(report)[-3:]]
    return [
        f"{each.kind.replace('_', ' ')}: {periods.verb_of(each, period)} at "
        f"{clock(period.since)}, {periods.course_of(each, period, report)}"
        for each, period in found
    ]


def phases(report: Report) -> Table:
    """With many ranks, list those that a finding names, and those that wait the least."""
    shown = report.phases
    if len(shown) > MAX_RANKS_LISTED:
        named = {rank for each in actionable(report) for rank in each.ranks[:3]}
        ordered = sorted(shown, key=lambda each: (each.rank not in named, each.waiting_s))
        shown = [*ordered[: MAX_RANKS_LISTED - 2], ordered[len(ordered) // 2], ordered[-1]]
    kinds = ("step", *names.PHASES, "waiting")
    rows = [[str(p.rank), *(seconds(getattr(p, f"{kind}_s")) for kind in kinds)] for p in shown]
    columns = (">rank", *(f">{kind}" for kind in kinds[:-1]), ">of it waiting")
    on_device = ", on the GPU's clock" * any(each.clock == "device" for each in shown)
    return Table(f"A mean step{on_device}", columns, rows, len(report.phases) - len(rows))


def to_look_at(attempt: AttemptSummary, ranks: Sequence[int | None]) -> WorkerSummary | None:
    """Return the worker of the first blamed rank. If none is blamed, one with a traceback."""
    if ranks:
        return next((w for w in attempt.workers if w.rank == ranks[0]), None)
    return next((w for w in attempt.workers if w.traceback), None)


def culprits(report: Report, most: int) -> dict[int, WorkerSummary]:
    """Return the worker to look at in each of the last few attempts that have one."""
    found = [
        (attempt.attempt, worker)
        for attempt in report.attempts
        if (worker := to_look_at(attempt, [attempt.culprit.rank] if attempt.culprit else ()))
    ]
    return dict(found[-most:])


def actionable(report: Report) -> list[Finding]:
    """Return the last findings that call for action, each attempt's root cause first."""
    return [finding for finding in report.findings if finding.severity != "info"][-_MAX_FINDINGS:]


def findings(report: Report) -> Table:
    rows = [
        [
            str(each.attempt),
            each.kind.replace("_", " "),
            each.category,
            rank_list(each.ranks) + "?" * (not each.certain) if each.ranks else "",
            each.advice,
        ]
        for each in actionable(report)
    ]
    return Table("What to do", (">attempt", "finding", "category", "to blame", "advice"), rows)


def waits_in(finding: Finding) -> Table:
    found = details.waits if (details := finding.details_as(Waits)) else []
    rows = [[row.ranks, row.waits_for, row.operation, row.tensors, row.place] for row in found]
    marked = [place for place, row in enumerate(found) if is_about(row, finding)]
    return Table("Who waited for whom", ("waiting", "for", "in", "tensors", "at"), rows, 0, marked)


def waits(report: Report) -> Table:
    """Return who waited for whom, from the last finding that has such a table."""
    found = [table for table in map(waits_in, actionable(report)) if table.rows]
    return found[-1] if found else Table("", (), ())


def attempts(report: Report, clock: Callable[[float], str | float] = clock) -> Table:
    rows: list[list[str | float]] = []
    for attempt in report.attempts[-_MAX_ATTEMPTS:]:
        until = attempt.ended_at or report.started_at + report.duration_s
        culprit = attempt.culprit
        blame = ""
        if culprit:
            doubt = "" if culprit.certain else "?"
            blame = f"rank {culprit.rank}{doubt} on {culprit.host} ({culprit.cause})"
        length = seconds(max(until - attempt.started_at, 0))
        started = clock(attempt.started_at)
        extent = (length, attempt.steps_text, str(attempt.world_size))
        rows.append([str(attempt.attempt), attempt.status, started, *extent, blame])
    columns = (">attempt", "status", "started", ">ran", ">steps", ">ranks", "culprit")
    return Table("Attempts", columns, rows, len(report.attempts) - len(rows))


def _rank(rank: int | None) -> str:
    return "" if rank is None else str(rank)


def _representative(
    timings: list[FunctionTiming], always: Sequence[int]
) -> list[tuple[str, FunctionTiming]]:
    if len(timings) <= MAX_RANKS_LISTED:
        return [(_rank(timing.rank), timing) for timing in timings]
    ordered = sorted((t for t in timings if t.rank not in always), key=lambda t: -t.p50_s)
    picks = {
        "blamed": [timing for timing in timings if timing.rank in always],
        "slowest other" if always else "slowest": ordered[: 1 if always else 3],
        "median": [ordered[len(ordered) // 2]],
        "fastest": ordered[-1:],
    }
    return [(f"{place}: {t.rank}", t) for place, chosen in picks.items() for t in chosen]


def functions(report: Report, most: int) -> Table:
    always = blamed(report)[:_MAX_BLAMED_LISTED]
    groups = [list(group) for _, group in groupby(report.functions, lambda timing: timing.function)]
    chosen = [
        (position, rank, timing)
        for group in groups[:most]
        for position, (rank, timing) in enumerate(_representative(group, always))
    ]
    rows = [
        [
            "" if position else timing.function,
            rank,
            f"{timing.calls:,}",
            f"{timing.failures:,}" if timing.failures else "",
            *map(seconds, (timing.p50_s, timing.p99_s, timing.max_s, timing.total_s)),
        ]
        for position, rank, timing in chosen
    ]
    columns = ("function", ">rank", ">calls", ">failed", ">p50", ">p99", ">max", ">total")
    marked = {place for place, (_, _, timing) in enumerate(chosen) if timing.rank in always}
    return Table("Timings", columns, rows, max(len(groups) - most, 0), marked)


def series_label(name: str, attributes: dict[str, object]) -> str:
    pairs = ", ".join(f"{key}={value}" for key, value in attributes.items())
    return f"{name} {{{pairs}}}" if pairs else name


def last_value(value: LastValue) -> str:
    return str(value.nonfinite) if value.value is None else number(value.value, value.unit)


def _spread(values: list[LastValue]) -> list[str]:
    ordered = sorted(values, key=lambda value: math.inf if value.value is None else value.value)
    picks = (ordered[0], ordered[len(ordered) // 2], ordered[-1])
    return [f"{last_value(pick)} (rank {pick.rank})" for pick in picks]


def metrics(report: Report) -> Table:
    ranks = sorted({value.rank for value in report.metrics}, key=lambda rank: rank or 0)
    groups = [
        (label, list(group))
        for label, group in groupby(report.metrics, lambda v: series_label(v.name, v.attributes))
    ]
    summed_up = len(ranks) > MAX_RANKS_LISTED // 2
    listed = blamed(report)[:_MAX_BLAMED_LISTED] if summed_up else ranks
    rows = []
    for label, values in groups[:_MAX_METRICS]:
        by_rank = {value.rank: last_value(value) for value in values if value.rank in listed}
        spread = _spread(values) if summed_up else []
        rows.append([label, *(by_rank.get(rank, "") for rank in listed), *spread])
    headings = ["value" if rank is None else f"rank {rank}" for rank in listed]
    columns = [f">{name}" for name in (*headings, *("lowest", "median", "highest") * summed_up)]
    return Table("Last values", ("metric", *columns), rows, len(groups) - len(rows))


def omissions(report: Report) -> list[str]:
    found = [f"telemetry dropped: {count:,} {what}" for what, count in report.dropped.items()]
    if report.sampled_ranks:
        found.append(
            f"functions, GPUs and your own metrics were read of {len(report.sampled_ranks)} ranks, "
            "the blamed ones among them; findings, steps and phases cover all"
        )
    return found


def notes(report: Report) -> list[str]:
    found = [
        f"attempt {each.attempt}, for a while: {each.summary}"
        for each in report.findings
        if each.severity == "info" and not each.is_stall
    ]
    found += [
        f"attempt {h.attempt} paused, then resumed: {h.summary}" for h in report.hangs if h.resumed
    ]
    return found[-10:] + omissions(report)

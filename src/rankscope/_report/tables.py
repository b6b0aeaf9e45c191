"""The report's tables as text, for the terminal and the page alike. None grows with the ranks."""

import math
import time
from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple

from rankscope._base import names
from rankscope._base.text import plural, rank_list, seconds, size
from rankscope._report.attempts import AttemptSummary, WorkerSummary
from rankscope._report.measurements import Timing, Value
from rankscope._report.report import Report

MAX_RANKS_LISTED = 8
_MAX_ATTEMPTS = 20
_MAX_METRICS = 40
_MAX_FINDINGS = 8


class Table(NamedTuple):
    title: str
    columns: Sequence[str]
    """Those that start with `>` hold numbers."""
    rows: Sequence[Sequence[str]]
    omitted: int = 0


def clock(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(moment))


def number(value: float, unit: str = "") -> str:
    if unit == "By":
        return size(value)
    if unit == "s" and value >= 0:
        return seconds(value)
    text = f"{value:,}" if isinstance(value, int) else f"{value:.5g}"
    return text if not unit or unit.startswith("{") else f"{text} {unit}"


def overview(report: Report) -> str:
    if not report.attempts:
        return f"started {clock(report.started_at)}"
    last = report.attempts[-1]
    parts = [
        f"started {clock(report.started_at)}",
        f"ran {seconds(report.duration_s)}",
        f"{plural(last.world_size, 'rank')} on {plural(last.nodes, 'node')}",
    ]
    if len(report.attempts) > 1:
        parts.append(plural(len(report.attempts) - 1, "restart"))
    if last.nodes_seen < last.nodes:
        parts.append(f"only {last.nodes_seen} of the nodes' journals are here")
    return ", ".join(parts)


def time_spent(report: Report) -> str:
    """Goodput, and what took the rest of the time. Empty if nothing is known of either."""
    if not report.time:
        return ""
    spent, goodput = report.time["spent_s"], report.time["goodput"]
    parts = ", ".join(
        f"{name} {seconds(spent[name])}"
        for name in sorted(spent, key=lambda name: -spent[name])
        if spent[name] >= 0.005 and (goodput is not None or name != "other")
    )
    return parts if goodput is None else f"goodput {goodput:.0%}: {parts}"


def phases(report: Report) -> Table:
    """Of many ranks: those that a finding names, and those that the others wait for."""
    shown = report.phases
    if len(shown) > MAX_RANKS_LISTED:
        named = {rank for each in actionable(report) for rank in each["ranks"][:3]}
        ordered = sorted(shown, key=lambda each: (each.rank not in named, each.waiting_s))
        shown = [*ordered[: MAX_RANKS_LISTED - 2], ordered[len(ordered) // 2], ordered[-1]]
    kinds = ("step", *names.PHASES, "waiting")
    rows = [[str(p.rank), *(seconds(getattr(p, f"{kind}_s")) for kind in kinds)] for p in shown]
    columns = (">rank", *(f">{kind}" for kind in kinds[:-1]), ">of it waiting")
    on_device = ", on the GPU's clock" * any(each.clock == "device" for each in shown)
    return Table(f"A mean step{on_device}", columns, rows, len(report.phases) - len(rows))


def _to_look_at(attempt: AttemptSummary) -> WorkerSummary | None:
    """The culprit. Where there is none, as when all fail alike, the first with a traceback."""
    if attempt.culprit:
        return next((w for w in attempt.workers if w.rank == attempt.culprit["rank"]), None)
    return next((w for w in attempt.workers if w.traceback), None)


def culprits(report: Report, most: int) -> list[tuple[int, WorkerSummary]]:
    """The worker to look at in each of the last attempts that has one."""
    found = [(a.attempt, worker) for a in report.attempts if (worker := _to_look_at(a))]
    return found[-most:]


def actionable(report: Report) -> list[dict[str, Any]]:
    """The last findings that call for action, each attempt's root cause first."""
    return [finding for finding in report.findings if finding["severity"] != "info"][
        -_MAX_FINDINGS:
    ]


def findings(report: Report) -> Table:
    rows = [
        [
            str(each["attempt"]),
            each["kind"].replace("_", " "),
            each["category"],
            rank_list(each["ranks"]) + "?" * (not each["certain"]) if each["ranks"] else "",
            each["advice"],
        ]
        for each in actionable(report)
    ]
    return Table("What to do", (">attempt", "finding", "category", "to blame", "advice"), rows)


def waits(report: Report) -> Table:
    """Who waited for whom, in the last finding that says."""
    found = [
        each["evidence"]["waits"] for each in actionable(report) if each["evidence"].get("waits")
    ]
    keys = ("ranks", "operation", "tensors", "waits_for", "place")
    rows = [[str(row.get(key, "")) for key in keys] for row in (found[-1] if found else ())]
    return Table("Who waited for whom", ("ranks", "in", "tensors", "for", "at"), rows)


def attempts(report: Report) -> Table:
    rows = []
    for attempt in report.attempts[-_MAX_ATTEMPTS:]:
        until = attempt.ended_at or report.started_at + report.duration_s
        culprit = attempt.culprit
        blame = ""
        if culprit:
            doubt = "" if culprit["certain"] else "?"
            blame = f"rank {culprit['rank']}{doubt} on {culprit['host']} ({culprit['cause']})"
        length = seconds(max(until - attempt.started_at, 0))
        started = clock(attempt.started_at)
        rows.append(
            [str(attempt.attempt), attempt.status, started, length, str(attempt.world_size), blame]
        )
    columns = (">attempt", "status", "started", ">ran", ">ranks", "culprit")
    return Table("Attempts", columns, rows, len(report.attempts) - len(rows))


def _rank(rank: int | None) -> str:
    return "" if rank is None else str(rank)


def _representative(timings: list[Timing]) -> list[tuple[str, Timing]]:
    if len(timings) <= MAX_RANKS_LISTED:
        return [(_rank(timing.rank), timing) for timing in timings]
    ordered = sorted(timings, key=lambda timing: -timing.p50_s)
    picks = {
        "slowest": ordered[:3],
        "median": [ordered[len(ordered) // 2]],
        "fastest": ordered[-1:],
    }
    return [(f"{place}: {t.rank}", t) for place, chosen in picks.items() for t in chosen]


def functions(report: Report, most: int) -> Table:
    groups = [list(group) for _, group in groupby(report.functions, lambda timing: timing.function)]
    rows = [
        [
            "" if position else timing.function,
            rank,
            f"{timing.calls:,}",
            f"{timing.failures:,}" if timing.failures else "",
            *map(seconds, (timing.p50_s, timing.p99_s, timing.max_s, timing.total_s)),
        ]
        for group in groups[:most]
        for position, (rank, timing) in enumerate(_representative(group))
    ]
    columns = ("function", ">rank", ">calls", ">failed", ">p50", ">p99", ">max", ">total")
    return Table("Timings", columns, rows, max(len(groups) - most, 0))


def series_label(name: str, attributes: dict[str, object]) -> str:
    pairs = ", ".join(f"{key}={value}" for key, value in attributes.items())
    return f"{name} {{{pairs}}}" if pairs else name


def last_value(value: Value) -> str:
    return str(value.nonfinite) if value.value is None else number(value.value, value.unit)


def _spread(values: list[Value]) -> list[str]:
    ordered = sorted(values, key=lambda value: math.inf if value.value is None else value.value)
    picks = (ordered[0], ordered[len(ordered) // 2], ordered[-1])
    return [f"{last_value(pick)} (rank {pick.rank})" for pick in picks]


def metrics(report: Report) -> Table:
    ranks = sorted({value.rank for value in report.metrics}, key=lambda rank: rank or 0)
    groups = [
        (label, list(group))
        for label, group in groupby(report.metrics, lambda v: series_label(v.name, v.attributes))
    ]
    listed = len(ranks) <= MAX_RANKS_LISTED // 2
    rows = []
    for label, values in groups[:_MAX_METRICS]:
        by_rank = {value.rank: last_value(value) for value in values}
        rows.append([label, *([by_rank.get(r, "") for r in ranks] if listed else _spread(values))])
    headings = ["value" if rank is None else f"rank {rank}" for rank in ranks]
    columns = [f">{name}" for name in (headings if listed else ("lowest", "median", "highest"))]
    return Table("Last values", ("metric", *columns), rows, len(groups) - len(rows))


def notes(report: Report) -> list[str]:
    found = [
        f"attempt {each['attempt']}, for a while: {each['summary']}"
        for each in report.findings
        if each["severity"] == "info" and not (each["kind"] == "hang" and report.hangs)
    ]
    found += [
        f"attempt {h.attempt} paused, then resumed: {h.summary}" for h in report.hangs if h.resumed
    ]
    dropped = [f"telemetry dropped: {count:,} {what}" for what, count in report.dropped.items()]
    return found[-10:] + dropped

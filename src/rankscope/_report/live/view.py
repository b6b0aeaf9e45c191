"""The screen of `rankscope top`: the job, what was found, and a row for each rank that fits."""

import time
from collections import Counter
from collections.abc import Iterable, Sequence
from statistics import fmean

from rich.console import Console
from rich.text import Text

from rankscope._base import names
from rankscope._base.text import plural, seconds
from rankscope._report import screen, speed
from rankscope._report.live import columns, ranks
from rankscope._report.live.job import LiveJob
from rankscope._report.live.ranks import TopRow, Trouble
from rankscope._report.screen import Cell, line

_MAX_FINDINGS, _LINES_A_FINDING, _LEAST_ROWS = 4, 3, 3
_MAX_HOTSPOTS, _LEAST_HOT_SHARE = 3, 0.05
_STYLES = {Trouble.BLAMED: "bold red", Trouble.UNHEARD: "red", Trouble.WARNED: "yellow"}


def _cells(row: TopRow) -> list[Cell | str]:
    style, host = _STYLES.get(row.trouble, ""), row.host.partition(".")[0]
    numbers = (column.cell(row) for column in columns.COLUMNS)
    role = row.worker.role if row.worker else ""
    return [Cell(str(row.rank), style), role, host, Cell(row.state, style), *numbers]


def _title(job: LiveJob) -> Text:
    report = job.report
    status = (report.status or "ended") if report else "starting"
    status = "hung" if job.is_hung else status
    parts = [f"role {report.role}"] if report and report.role else []
    if report and report.started_at and (job.is_running or report.duration_s):
        ran = time.time() - report.started_at if job.is_running else report.duration_s
        parts.append(f"ran {seconds(max(round(ran), 1))}")
    for last in report.attempts[-1:] if report else ():
        parts.append(f"{plural(last.world_size, 'rank')} on {plural(last.nodes, 'node')}")
        parts += [f"attempt {last.attempt}"] if last.attempt else []
    title = line(f"job {job.run.name} ", "bold") + line(status, screen.status_style(status))
    return title + line("".join(f", {part}" for part in parts))


def _job_rate(rows: Sequence[TopRow], name: str) -> float | None:
    found = [
        rate * size
        for row in rows
        if (rate := row.rate(name)) and (size := row.own(names.DATA_PARALLEL_SIZE))
    ]
    return fmean(found) if found else None


def _hotspots(rows: Sequence[TopRow]) -> list[Text]:
    """The hottest lines, by their mean share of a step over the ranks that have been read."""
    ranks = [row.worker.moments.now.hotspots for row in rows if row.worker and row.steps]
    shares = Counter[str]()
    for each in ranks:
        shares.update(each)
    return [
        line(f"hot: {total / len(ranks):4.0%} {place}", "dim")
        for place, total in shares.most_common(_MAX_HOTSPOTS)
        if total / len(ranks) >= _LEAST_HOT_SHARE
    ]


def _progress(job: LiveJob, rows: Sequence[TopRow]) -> str:
    parts = []
    if steps := [row.steps for row in rows if row.steps]:
        parts.append(f"step {max(steps):,}")
    trials = [trial for row in rows if (trial := row.own(names.JOB_TRIAL))]
    parts += [f"trial {max(trials):.0f}"] if trials else []
    parts += [f"{takes} a step"] if (takes := columns.STEP_TIME.median(rows)) else []
    rates = (_job_rate(rows, name) for name in (names.SAMPLES, names.TOKENS))
    parts += filter(None, [speed.rates(*rates)])
    bad = next((str(row.loss) for row in rows if row.has_bad_loss), "")
    parts += [f"loss {loss}"] if (loss := bad or columns.LOSS.median(rows)) else []
    if (spent := job.wall_time) and (goodput := spent.goodput) is not None:
        lost = dict(spent.spent_s)
        del lost["training"]
        most = sorted((name for name in lost if lost[name] >= 1), key=lambda name: -lost[name])[:3]
        where = ", ".join(f"{name} {seconds(round(lost[name]))}" for name in most)
        parts.append(f"goodput {goodput:.0%}" + (f" ({where})" if where else ""))
    return ", ".join(parts)


def _findings(job: LiveJob) -> list[Text]:
    """List this attempt's findings, and then the report's other headlines."""
    if job.report is None:
        return []
    report = job.report
    current = [f for f in report.findings if f.attempt == job.attempt and f.severity != "info"]
    lines = [
        line(
            f"{time.strftime('%H:%M:%S', time.localtime(each.began_at))} {each.summary}",
            "bold red" if each.severity == "error" else "yellow",
        )
        for each in current
    ]
    lines[1:1] = [line(each.advice) for each in current[:1]]
    others = [
        each.text
        for each in report.headlines
        if not (each.is_hint or (each.finding and each.finding.attempt == job.attempt))
    ]
    others += [
        f"{w.role}: {w.status}, {plural(w.attempts[-1].world_size, 'rank')} (--role shows them)"
        for w in report.worlds
        if w.attempts
    ]
    lines += [line(headline, "yellow") for headline in reversed(others)]
    if len(lines) > _MAX_FINDINGS + 1:
        more = len(lines) - _MAX_FINDINGS
        lines[_MAX_FINDINGS:] = [line(f"and {more:,} more, which `rankscope report` gives", "dim")]
    return lines


def _state_counts(job: LiveJob, rows: Sequence[TopRow]) -> str:
    states = Counter(row.state for row in rows)
    parts = [f"{count:,} {state}" for state, count in states.items()]
    for last in job.report.attempts[-1:] if job.report else ():
        if (absent := last.world_size - len(rows)) > 0:
            parts.append(f"{absent:,} whose node's journal is not here")
    return f"ranks: {', '.join(parts)}" if rows else "no rank has started"


def _wrapped(console: Console, lines: Iterable[Text]) -> list[Text]:
    found: list[Text] = []
    for text in lines:
        parts = list(text[: console.width * (_LINES_A_FINDING + 1)].wrap(console, console.width))
        if len(parts) > _LINES_A_FINDING:
            parts[_LINES_A_FINDING - 1 :] = [Text(" ").join(parts[_LINES_A_FINDING - 1 :])]
            parts[-1].truncate(console.width, overflow="ellipsis")
        found += parts
    return found


class View:
    def __init__(self, job: LiveJob, console: Console) -> None:
        self.first = 0
        """The index of the first row that is shown."""
        self.room = 0
        """How many rows fitted the last time that the screen was drawn."""
        self._job, self._console = job, console

    def draw(self, height: int, keys: str = "") -> Text:
        job, rows = self._job, ranks.rows(self._job)
        self.first = max(min(self.first, len(rows) - self.room), 0)
        fresh: set[int] = set()
        for _ in range(2):  # Fresh values can reorder the rows, and bring others into view.
            if stale := {row.rank for row in rows[self.first : self.first + height]} - fresh:
                job.refresh(stale)
                fresh, rows = fresh | stale, ranks.rows(job)
        top = [_title(job), line(_progress(job, rows)), *_findings(job), *_hotspots(rows)]
        head = _wrapped(self._console, [text for text in top if text])
        numbers = [column.median(rows) for column in columns.COLUMNS]
        medians = [["median", "", "", "", *numbers]] if len(rows) > 2 else []
        counts = _wrapped(self._console, [line(_state_counts(job, rows), "dim")])[:1]
        fixed = len(counts) + len(medians) + 3  # A gap, the columns' titles, and the last line.
        head = head[: max(height - fixed - _LEAST_ROWS, 2)]
        self.room = max(height - len(head) - fixed, 1)
        shown = rows[self.first : self.first + self.room]
        cells: list[list[Cell | str]] = [[Cell(text, "dim") for text in row] for row in medians]
        cells += map(_cells, shown)
        width = self._console.width
        table = [screen.grid(columns.TITLES, cells, width, columns.DROPPED)] if rows else []
        foot = [keys] if keys else []
        foot += ["`rankscope stacks` shows where they are"] * any(row.idle_s for row in shown)
        if len(shown) < len(rows):
            foot.insert(0, f"rows {self.first + 1:,}-{self.first + len(shown):,}, worst first")
        if 0 < (read := sum(bool(row.steps) for row in rows)) < len(rows) and medians:
            foot.append(f"{read:,} ranks' steps are read")
        last = line("; ".join(foot), "dim")
        last.truncate(width, overflow="ellipsis")
        return Text("\n").join([*head, Text(), *counts, *table, *([last] if foot else [])])

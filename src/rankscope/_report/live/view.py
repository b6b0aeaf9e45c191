"""The screen of `rankscope top`: the job, what was found, and a row for each rank that fits."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from statistics import median_low
from typing import Any

from rich.console import Console
from rich.text import Text

from rankscope._base import names
from rankscope._base.text import plural, seconds
from rankscope._report import screen
from rankscope._report.live import ranks
from rankscope._report.live.job import LiveJob
from rankscope._report.live.ranks import Row, Trouble
from rankscope._report.screen import Cell, line

_MAX_FINDINGS, _LINES_A_FINDING, _LEAST_ROWS = 4, 3, 3
_STYLES = {Trouble.BLAMED: "bold red", Trouble.UNHEARD: "red", Trouble.WARNED: "yellow"}
_PHASES = {
    "data": "data",
    "forward": "fwd",
    "backward": "bwd",
    "optimizer": "opt",
    "waiting": "wait",
}


def _share(value: float) -> str:
    return f"{value:.0%}"


def _phase(name: str) -> Callable[[Row], float | None]:
    return lambda row: row.shares.get(name)


_NUMBERS: dict[str, tuple[Callable[[Row], Any], Callable[[Any], str]]] = {
    "step": (lambda row: row.steps, "{:,}".format),
    "idle": (lambda row: row.idle_s, lambda value: seconds(round(value))),
    "takes": (lambda row: row.step_s, seconds),
    "late": (lambda row: row.lag_s if (row.lag_s or 0) >= 1e-3 else None, seconds),
    **{title: (_phase(name), _share) for name, title in _PHASES.items()},
    "loss": (lambda row: row.loss, "{:.4g}".format),
    "memory": (lambda row: row.memory, screen.memory),
    "GPU": (lambda row: row.gpu, _share),
    "GPU mem": (lambda row: row.gpu_memory, screen.memory),
}
_COLUMNS = (">rank", "host", "state", *(f">{title}" for title in _NUMBERS))
# What a narrow terminal does without, in order.
_DROPPED = ("opt", "fwd", "bwd", "GPU mem", "late", "data", "host", "GPU", "wait", "memory", "loss")


def _median(rows: Sequence[Row], title: str) -> str:
    get, show = _NUMBERS[title]
    values = [value for row in rows if (value := get(row)) is not None and value == value]
    is_sparse = title in ("late", "idle") and len(values) * 2 <= sum(bool(r.steps) for r in rows)
    return show(median_low(values)) if values and not is_sparse else ""


def _cells(row: Row) -> list[Cell | str]:
    style = _STYLES.get(row.trouble, "")
    marked = {"idle": "yellow", "loss": "bold red" * row.has_bad_loss}
    numbers = [
        Cell("" if (value := get(row)) is None else show(value), marked.get(title, ""))
        for title, (get, show) in _NUMBERS.items()
    ]
    return [
        Cell(str(row.rank), style),
        row.host.partition(".")[0],
        Cell(row.state, style),
        *numbers,
    ]


def _title(job: LiveJob) -> Text:
    report = job.report
    status = (report.status or "ended") if report else "starting"
    status = "hung" if job.is_hung else status
    parts = []
    if report and report.started_at and (job.is_running or report.duration_s):
        ran = time.time() - report.started_at if job.is_running else report.duration_s
        parts.append(f"ran {seconds(max(round(ran), 1))}")
    for last in report.attempts[-1:] if report else ():
        parts.append(f"{plural(last.world_size, 'rank')} on {plural(last.nodes, 'node')}")
        parts += [f"attempt {last.attempt}"] if last.attempt else []
    title = line(f"job {job.run.name} ", "bold") + line(status, screen.status_style(status))
    return title + line("".join(f", {part}" for part in parts))


def _progress(job: LiveJob, rows: Sequence[Row]) -> str:
    parts = []
    if steps := [row.steps for row in rows if row.steps]:
        parts.append(f"step {max(steps):,}")
    parts += [f"{takes} a step"] if (takes := _median(rows, "takes")) else []
    bad = next((str(row.loss) for row in rows if row.has_bad_loss), "")
    parts += [f"loss {loss}"] if (loss := bad or _median(rows, "loss")) else []
    if (leader := job.nodes.get(0)) and (goodput := leader.gauge(names.JOB_GOODPUT)) is not None:
        lost = {name: leader.gauge(names.JOB_TIME, name) or 0.0 for name in names.TIME_CATEGORIES}
        del lost["training"]
        most = sorted((name for name in lost if lost[name] >= 1), key=lambda name: -lost[name])[:3]
        where = ", ".join(f"{name} {seconds(round(lost[name]))}" for name in most)
        parts.append(f"goodput {goodput:.0%}" + (f" ({where})" if where else ""))
    return ", ".join(parts)


def _findings(job: LiveJob) -> list[Text]:
    """Those of this attempt first."""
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
    lines += [line(headline, "yellow") for headline in reversed(others)]
    if len(lines) > _MAX_FINDINGS + 1:
        more = len(lines) - _MAX_FINDINGS
        lines[_MAX_FINDINGS:] = [line(f"and {more:,} more, which `rankscope report` gives", "dim")]
    return lines


def _census(job: LiveJob, rows: Sequence[Row]) -> str:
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
        """The place of the first row that is shown."""
        self.room = 0
        self._job, self._console = job, console

    def draw(self, height: int, keys: str = "") -> Text:
        job, rows = self._job, ranks.rows(self._job)
        self.first = max(min(self.first, len(rows) - self.room), 0)
        fresh: set[int] = set()
        for _ in range(2):  # What is read of a rank can move it, and bring another into view.
            if stale := {row.rank for row in rows[self.first : self.first + height]} - fresh:
                job.look_at(stale)
                fresh, rows = fresh | stale, ranks.rows(job)
        top = [_title(job), line(_progress(job, rows)), *_findings(job)]
        head = _wrapped(self._console, [text for text in top if text])
        medians = [["median", "", "", *(_median(rows, t) for t in _NUMBERS)]] * (len(rows) > 2)
        census = _wrapped(self._console, [line(_census(job, rows), "dim")])[:1]
        fixed = len(census) + len(medians) + 3  # A gap, the columns' titles, and the last line.
        head = head[: max(height - fixed - _LEAST_ROWS, 2)]
        self.room = max(height - len(head) - fixed, 1)
        shown = rows[self.first : self.first + self.room]
        cells: list[list[Cell | str]] = [[Cell(text, "dim") for text in row] for row in medians]
        cells += map(_cells, shown)
        table = [screen.grid(_COLUMNS, cells, self._console.width, _DROPPED)] if rows else []
        foot = [keys] if keys else []
        foot += ["`rankscope stacks` shows where they are"] * any(row.idle_s for row in shown)
        if len(shown) < len(rows):
            foot.insert(0, f"rows {self.first + 1:,}-{self.first + len(shown):,}, worst first")
        if 0 < (read := sum(bool(row.steps) for row in rows)) < len(rows) and medians:
            foot.append(f"{read:,} ranks' steps are read")
        last = line("; ".join(foot), "dim")
        last.truncate(self._console.width, overflow="ellipsis")
        return Text("\n").join([*head, Text(), *census, *table, *([last] if foot else [])])

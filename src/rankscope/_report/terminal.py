"""The report for a terminal. The job's text is escaped, and never read as markup."""

from rich.table import Table
from rich.text import Text

from rankscope._base.text import printable, size
from rankscope._report import account_tables, screen, speed, tables, tracebacks
from rankscope._report.report import Report

_STYLES = {"succeeded": "bold green", "running": "bold blue", "cancelled": "bold yellow"}
_MAX_PART_LINES = 24
_MAX_FUNCTIONS, _MAX_HOTSPOTS = 15, 6


def show(report: Report) -> None:
    console = screen.console()

    def line(text: str = "", style: str = "") -> None:
        console.print(Text(printable(text), style), soft_wrap=True)

    def excerpt(title: str, text: str) -> None:
        line()
        line(title, "bold")
        for part in tracebacks.fold(text):
            if part.folded_as:
                line(f"    ... {part.folded_as}", "dim")
                continue
            lines, half = part.text.split("\n"), _MAX_PART_LINES // 2
            if len(lines) > _MAX_PART_LINES + 1:
                lines[half:-half] = [f"  ... {len(lines) - 2 * half} more lines"]
            for each in lines:
                line(f"  {each.expandtabs()[:500]}")

    for headline in report.headlines:
        line(headline.text, "bold")
    role = f"role {report.role}" if report.role else ""
    job = " ".join(filter(None, ("job", report.job_id, role, report.status)))
    line(job, _STYLES.get(report.status or "running", "bold red"))
    line(tables.overview(report), "dim")
    for figures in filter(None, (tables.time_spent(report), speed.throughput(report))):
        line(figures, "dim")
    for course in tables.courses(report):
        line(course, "dim")
    for note in tables.notes(report):
        line(note, "yellow")

    def grid(table: tables.Table) -> None:
        if table.rows:
            line()
            line(table.title, "bold")
            console.print(_grid(table))
            if table.omitted:
                line(f"  and {table.omitted} more, which --json lists", "dim")

    grid(tables.findings(report))
    grid(tables.waits(report))
    for attempt, worker in tables.culprits(report, most=2).items():
        if worker.traceback or worker.output:
            title = "Traceback" if worker.traceback else "Last output"
            memory = f" (using {size(worker.memory_bytes)})" if worker.memory_bytes else ""
            where = f"rank {worker.rank} in attempt {attempt}"
            excerpt(f"{title} of {where}{memory}", worker.traceback or worker.output)
    for hang in [hang for hang in report.hangs if not hang.resumed][-1:]:
        for group in hang.groups[:4]:
            last = f", last collective {group.last_collective}" if group.last_collective else ""
            stack = group.stack or f"no stack: {group.condition}"
            excerpt(f"Stack of {group.ranks}{last}", stack)
    grid(tables.attempts(report))
    for table in account_tables.tables(report):
        grid(table)
    for advice in account_tables.advice(report):
        line()
        line(advice)
    grid(tables.phases(report))
    grid(speed.hotspots(report, _MAX_HOTSPOTS))
    grid(speed.throughput_by_rank(report))
    grid(tables.functions(report, _MAX_FUNCTIONS))
    grid(tables.metrics(report))


def _grid(table: tables.Table) -> Table:
    grid = Table(box=None, header_style="dim", padding=(0, 0, 0, 2))
    for column in table.columns:
        numeric = column.startswith(">")
        grid.add_column(
            column.lstrip(">"),
            justify="right" if numeric else "left",
            no_wrap=numeric,
            overflow="fold",
        )
    for row in table.rows:
        grid.add_row(*(Text(printable(str(cell))) for cell in row))
    return grid

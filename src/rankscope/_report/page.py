"""The report as one HTML file that needs nothing else."""

from collections.abc import Sequence
from importlib import resources
from typing import Any

import jinja2
from markupsafe import Markup
from plotly.offline import get_plotlyjs

from rankscope import __version__
from rankscope._base.text import plural
from rankscope._report import history, tables
from rankscope._report.report import Report
from rankscope._report.sources import Process

_MAX_TIMELINE_ATTEMPTS = 50
_MAX_FUNCTIONS = 60


def _timeline(report: Report) -> list[dict[str, Any]]:
    """A bar for each attempt, and for each of its ranks. Of many ranks, only the blamed ones."""
    bars = []
    for attempt in report.attempts[-_MAX_TIMELINE_ATTEMPTS:]:
        start = attempt.started_at - report.started_at
        end = attempt.ended_at - report.started_at if attempt.ended_at else report.duration_s

        def bar(row: str, kind: str, text: str, start: float = start, end: float = end) -> None:
            bars.append({"row": row, "kind": kind, "text": text[:200], "start": start, "end": end})

        bar("job", attempt.status, f"attempt {attempt.attempt}: {attempt.summary}")
        few = attempt.world_size <= 2 * tables.MAX_RANKS_LISTED
        blamed = [w for w in attempt.workers if w.verdict in ("culprit", "suspect")][:3]
        for worker in attempt.workers if few else blamed:
            quiet = "succeeded" if worker.ending == "finished" else "stopped"
            kind = quiet if worker.verdict == "none" else worker.verdict
            bar(f"rank {worker.rank}", kind, worker.summary)
        if not few and (others := len(attempt.workers) - len(blamed)):
            kind = "victim" if attempt.status == "failed" else attempt.status
            bar("other ranks", kind, plural(others, "rank"))
    return bars


def _asset(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text("utf-8")


def render(report: Report, processes: Sequence[Process]) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["number"] = tables.number
    data = {
        "timeline": _timeline(report),
        "curves": history.curves(report, processes),
        "logs": history.logs(report, processes),
    }
    return environment.from_string(_asset("page.html")).render(
        report=report,
        overview=tables.overview(report),
        notes=tables.notes(report),
        culprits=tables.culprits(report, most=3),
        hangs=[hang for hang in report.hangs if not hang.resumed][-2:],
        findings=tables.findings(report),
        waits=tables.waits(report),
        attempts=tables.attempts(report),
        functions=tables.functions(report, _MAX_FUNCTIONS),
        metrics=tables.metrics(report),
        data=data,
        version=__version__,
        style=Markup(_asset("page.css")),
        script=Markup(_asset("page.js")),
        plotly=Markup(get_plotlyjs()),
    )

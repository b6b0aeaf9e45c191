"""The report as one self-contained HTML file."""

import base64
import gzip
import json
from collections.abc import Sequence
from datetime import datetime, timezone
from importlib import resources

import jinja2
from markupsafe import Markup
from plotly.offline import get_plotlyjs

from rankscope import __version__
from rankscope._base import names
from rankscope._base.text import seconds
from rankscope._model.codec import to_plain
from rankscope._report import account_tables, speed, tables
from rankscope._report.page import cards, curves, flame, logs, ranks, timeline
from rankscope._report.reading.processes import Process, without_gc
from rankscope._report.report import Report

MAX_BYTES = 9_500_000
_MAX_FUNCTIONS, _MAX_HOTSPOTS = 60, 10
_SCRIPTS = (
    "view",
    "charts",
    "timeline",
    "steps",
    "scales",
    "curves",
    "by_step",
    "measures",
    "ranks",
    "flame",
    "logs",
    "main",
)


def _asset(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text("utf-8")


def _encoded(text: str) -> bytes:
    """Escape lone surrogates, which an error's message may hold and UTF-8 cannot."""
    return text.encode(errors="backslashreplace")


def _packed(text: str) -> Markup:
    """Compress text for the browser to unpack. In base64, it cannot close its HTML element."""
    return Markup(base64.b64encode(gzip.compress(_encoded(text), 5, mtime=0)).decode())


def _packed_json(data: object) -> Markup:
    return _packed(json.dumps(to_plain(data), separators=(",", ":"), allow_nan=False))


def _utc(moment: float) -> str:
    return datetime.fromtimestamp(moment, timezone.utc).strftime("%Y-%m-%d %H:%M:%S UTC")


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"seconds": seconds, "utc": _utc}
    return environment.from_string(_asset("page.html"))


@without_gc()
def render(report: Report, processes: Sequence[Process]) -> str:
    featured = ranks.featured(report)
    measures = ranks.measures(report, featured)
    drawn = curves.read(report, processes, featured)
    shown = cards.build(report, measures, drawn)
    directory = ranks.directory(report, processes)
    data = {
        "start": report.started_at,
        "span": [0, report.duration_s] if report.duration_s else curves.span(drawn),
        "blamed": tables.blamed(report),
        "featured": featured,
        "ranks": directory,
        "measures": [measure.for_page() for measure in measures.values()],
        "evidence": [c.key for card in shown for c in card.charts if c.kind == "measure"],
        "steps": names.STEPS,
        "curves": list(drawn.values()),
        "flames": flame.graphs(report, featured),
        "timeline": timeline.build(report, shown, featured),
    }
    content = {
        "report": report,
        "extent": tables.extent(report),
        "notes": cards.notes(report, shown),
        "cards": shown,
        "attempts": tables.attempts(report, clock=lambda moment: moment),
        "account": account_tables.tables(report),
        "account_advice": account_tables.advice(report),
        "functions": tables.functions(report, _MAX_FUNCTIONS),
        "hotspots": speed.hotspots(report, _MAX_HOTSPOTS),
        "throughput": speed.throughput(report),
        "throughput_by_rank": speed.throughput_by_rank(report),
        "metrics": tables.metrics(report),
        "has_curves": bool(drawn),
        "has_peers": len(directory.hosts) > 1,
        "version": __version__,
        "style": Markup(_asset("page.css")),
        "script": Markup("\n".join(_asset(f"{name}.js") for name in _SCRIPTS)),
        "data": _packed_json(data),
        "plotly": _packed(get_plotlyjs()),
    }
    template, excerpts = _template(), logs.read(report, processes, featured, shown)
    room = MAX_BYTES - len(_encoded(template.render(content, logs="")))
    for selection in excerpts.ever_shorter():
        if len(packed := _packed_json(selection)) <= room:
            break
    return _encoded(template.render(content, logs=packed)).decode()

"""A process's values with their exact steps, thinned to what a chart has room for."""

import math
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

from rankscope._export.journal.layout import Category
from rankscope._model.parts.progress import Numbering
from rankscope._report.page.ranks import label_of
from rankscope._report.reading.processes import Process
from rankscope._report.reading.values import chunks

# Single values take this much longer to read than exports of the same size.
_SLOWER = 8


class StepPoint(NamedTuple):
    time: float
    value: float
    step: int
    trial: int


def _thinned(points: list[StepPoint], most: int) -> list[StepPoint]:
    """Keep each stretch's lowest and highest point, and its first that is not finite."""
    width, kept = math.ceil(len(points) / max(most // 2, 1)), []
    for _, group in groupby(points, attrgetter("trial")):
        own = list(group)
        for part in (own[start : start + width] for start in range(0, len(own), width)):
            finite = [point for point in part if math.isfinite(point.value)]
            picks = [pick(finite, key=attrgetter("value")) for pick in (min, max) if finite]
            picks += [point for point in part if not math.isfinite(point.value)][:1]
            kept += sorted(set(picks), key=lambda point: (point.time, point.step))
    return kept


def read(
    process: Process, numbering: Numbering, most_bytes: float, most: int
) -> dict[str, list[StepPoint]]:
    """By each series' label. Empty if there is too much to read; the page then estimates steps."""
    found: dict[str, list[StepPoint]] = {}
    if process.size(Category.VALUES) * _SLOWER <= most_bytes:
        for chunk in chunks(process, numbering):
            rows = zip(chunk.times, chunk.values, chunk.steps, chunk.trials, strict=True)
            found.setdefault(label_of(chunk.name, chunk.attributes), []).extend(
                StepPoint(time, value, step, trial or 0)
                for time, value, step, trial in rows
                if step is not None
            )
    return {
        label: points if len(points) <= most else _thinned(points, most)
        for label, points in found.items()
        if points
    }

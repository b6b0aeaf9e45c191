"""Reading the single values of a process's gauges, with their steps."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from rankscope._base.errors import warn_once
from rankscope._base.records import Attributes
from rankscope._export.journal.layout import Category
from rankscope._export.otlp.messages import plain_attributes
from rankscope._model.parts.progress import Numbering
from rankscope._model.values import COLUMNS, NO_STEP, Columns
from rankscope._report.reading import decoding
from rankscope._report.reading.processes import Process
from rankscope._report.reading.series import Reading


class Chunk(NamedTuple):
    """Consecutive values of one series, by column."""

    name: str
    attributes: Attributes
    values: Sequence[float]
    times: Sequence[float]
    steps: Sequence[int | None]
    """The training's own numbers."""
    trials: Sequence[int | None]
    is_thinned: bool = False
    """There were more values, and these are their extremes."""
    parts: Sequence[Sequence[float]] = ()


class StoredChunk(NamedTuple):
    name: str
    attributes: Attributes
    columns: Columns


def stored_chunks(process: Process, wanted: Callable[[str], bool] = bool) -> Iterator[StoredChunk]:
    """Like `chunks`, with the steps as the process wrote them."""
    for frame in process.frames(Category.VALUES):
        for metric in (each for scope in decoding.metric_scopes(frame) for each in scope.metrics):
            for point in metric.gauge.data_points:
                attributes = plain_attributes(point.attributes)
                packed = attributes.pop(COLUMNS, None)
                series = Reading(metric.name, "gauge", "", attributes, 0, False)
                if not wanted(series.label):
                    continue
                if isinstance(packed, bytes) and (columns := Columns.unpack(packed)):
                    yield StoredChunk(series.label, series.own_attributes(), columns)
                else:
                    warn_once(f"skipped values of {series.label!r} that cannot be read")


def chunks(
    process: Process, numbering: Numbering, wanted: Callable[[str], bool] = bool
) -> Iterator[Chunk]:
    """Each series comes in the order recorded. Journals of earlier releases have none."""
    for name, attributes, (values, times, stamps, omitted, parts) in stored_chunks(process, wanted):
        steps = [
            stamp if stamp >= 0 else None if stamp == NO_STEP else numbering.number(~stamp)
            for stamp in stamps
        ]

        def trial(stamp: int, time: float) -> int:
            return numbering.trial_of(~stamp) if NO_STEP < stamp < 0 else numbering.trial_at(time)

        if not values:
            continue
        first, last = trial(stamps[0], times[0]), trial(stamps[-1], times[-1])
        trials = [first] * len(values) if first == last else list(map(trial, stamps, times))
        yield Chunk(name, attributes, values, times, steps, trials, omitted > 0, parts)

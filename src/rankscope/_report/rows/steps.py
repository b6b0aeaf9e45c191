"""One row for each step of each rank: its times, and the values recorded in it."""

from bisect import bisect_left
from collections.abc import Iterator

from rankscope._base import names
from rankscope._model.values import STEP_PARTS
from rankscope._report.reading import values
from rankscope._report.reading.runs import Run
from rankscope._report.reading.values import Chunk
from rankscope._report.rows.metrics import Row, Source, sources

# A step's series are written at different moments, so its row stays open for this many more steps.
_OPEN_ROWS = 20_000
_Key = tuple[int, int, int, int]
"""A trial, how often the process's and the series' steps have gone back, and a step."""
_OWN_COLUMNS = {"step", "rank", "attempt", "time", "trial", "role", "duration_s", *STEP_PARTS}


def _column(chunk: Chunk) -> str:
    if chunk.name == names.STEP_DURATION:
        return "duration_s"
    labels = ",".join(f"{key}={value}" for key, value in chunk.attributes.items())
    if labels:
        return f"{chunk.name}{{{labels}}}"
    return f"metric.{chunk.name}" if chunk.name in _OWN_COLUMNS else chunk.name


def _restarts(source: Source) -> list[float]:
    """When the steps' numbers went back, as after a roll-back, or when training follows a loop."""
    found, last_step, last_time, last_trial = [], -1, 0.0, 0
    for chunk in values.chunks(source.process, source.numbering, names.STEP_DURATION.__eq__):
        for step, time, trial in zip(chunk.steps, chunk.times, chunk.trials, strict=True):
            if (step or 0) <= last_step and trial == last_trial:
                found.append(last_time)
            last_step, last_time, last_trial = step or 0, time, trial or 0
    return found


def _rows_of(source: Source) -> Iterator[Row]:
    place = {"rank": source.process.rank, "attempt": source.process.resource.attempt} | source.role
    rows: dict[_Key, Row] = {}
    restarts = _restarts(source)
    latest: dict[str, tuple[_Key, int]] = {}
    """By column: its latest row, and its number of values there."""
    for chunk in values.chunks(*source):
        column = _column(chunk)
        last, count = latest.get(column, ((-1, 0, 0, 0), 0))
        for at, (value, step, time, trial) in enumerate(
            zip(chunk.values, chunk.steps, chunk.times, chunk.trials, strict=True)
        ):
            if step is None or trial is None:
                continue
            restart = bisect_left(restarts, time)
            rewinds = last[2] + (step < last[3]) if last[:2] == (trial, restart) else 0
            key = trial, restart, rewinds, step
            last, count = key, count + 1 if key == last else 1
            if (row := rows.get(key)) is None:
                row = rows[key] = {"step": step, **place, "time": time, "trial": trial}
            elif time > row["time"]:
                row["time"] = time
            mean = row.get(column) if count > 1 else None
            row[column] = value if mean is None else (mean * (count - 1) + value) / count
            if chunk.parts:
                row.update(zip(STEP_PARTS, (part[at] for part in chunk.parts), strict=False))
        latest[column] = last, count
        if len(rows) > 2 * _OPEN_ROWS:
            yield from _close(rows, len(rows) - _OPEN_ROWS)
    yield from _close(rows, len(rows))


def _close(rows: dict[_Key, Row], count: int) -> Iterator[Row]:
    return map(rows.pop, sorted(rows)[:count])


def rows(run: Run) -> Iterator[Row]:
    for source in sources(run):
        yield from _rows_of(source)

"""Keeping every value of a gauge with its step and time, for the journal."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rankscope._base.errors import count_dropped
from rankscope._base.records import Attributes, Point, Snapshot, take
from rankscope._model.values import COLUMNS, NO_STEP, Columns

# A series may keep this many values for each step, and for each second, and can save up the rest.
PER_STEP, PER_SECOND, MOST_SAVED = 64, 1_000, 100_000
_MAX_QUEUED_BYTES = 128 * 2**20
_FRAME_BYTES = 2**18


class StepClock:
    """Which step a value belongs to, if its caller does not say. The worker's probes move it."""

    def __init__(self) -> None:
        self.count: int | None = None
        """Among this process's steps, from 0. Readers turn it into the training's own number."""
        self.on_given: Callable[[int], None] | None = None
        """Called with each step that the job gives to `put_metric`, once in each step."""
        self._given: int | None = None
        self._given_at: int | None = None

    def stamp(self, given: int | None) -> int:
        """The step, in the form of `Columns.steps`."""
        if given is None:
            return NO_STEP if (count := self.count) is None else ~count
        if (on_given := self.on_given) and (given != self._given or self.count != self._given_at):
            self._given, self._given_at = given, self.count
            on_given(given)
        return given


step_clock = StepClock()


def _extremes(values: Sequence[float], most: int) -> Iterator[int]:
    """The indexes of the lowest and highest value of each stretch, and of its first NaN or inf."""
    width = math.ceil(len(values) / max(most // 2, 1))
    for start in range(0, len(values), width):
        finite = stretch = values[start : start + width]
        kept = set()
        if not math.isfinite(sum(stretch, 0.0)):
            finite = list(filter(math.isfinite, stretch))
            kept = set([at for at, value in enumerate(stretch) if not math.isfinite(value)][:1])
        if finite:
            kept |= {stretch.index(min(finite)), stretch.index(max(finite))}
        yield from (start + at for at in sorted(kept))


class ValueQueue:
    """The packed values of all series, until the pipeline's thread writes them."""

    def __init__(self) -> None:
        self._points: deque[Point] = deque()
        self._bytes = 0

    def add(self, name: str, attributes: Attributes, columns: Columns) -> None:
        if self._bytes > _MAX_QUEUED_BYTES:  # The disk has stopped answering.
            count_dropped("metrics", "queue_full", len(columns.values))
            return
        packed = columns.pack()
        self._points.append(Point(name, "gauge", "", attributes | {COLUMNS: packed}, 0, 0))
        self._bytes += len(packed)

    @property
    def has_frame(self) -> bool:
        return self._bytes >= _FRAME_BYTES

    def snapshots(self) -> Iterator[Snapshot]:
        """Take what is queued, in pieces that a reader can hold in memory."""
        points, size, self._bytes = [], 0, 0
        for point in take(self._points, len(self._points)):
            points.append(point)
            if (size := size + len(point.attributes[COLUMNS])) >= _FRAME_BYTES:
                yield Snapshot(time.time_ns(), points)
                points, size = [], 0
        if points:
            yield Snapshot(time.time_ns(), points)


class ValueLog:
    """The values of one gauge that are not yet packed."""

    def __init__(
        self, name: str, attributes: Attributes, queue: ValueQueue, parts: int = 0
    ) -> None:
        self.rows: list[Any] = []
        """Flat: a value, its time, its step and its `parts`. One `extend` is atomic."""
        self._name, self._attributes, self._queue, self._width = name, attributes, queue, 3 + parts
        self._allowed: float = MOST_SAVED
        self._packed_at, self._last_step = time.monotonic(), NO_STEP

    def pack(self) -> None:
        """Move the rows to the queue. The caller holds the registry's lock."""
        if not (end := len(self.rows)):
            return
        table = [self.rows[at : end : self._width] for at in range(self._width)]
        del self.rows[:end]
        count, allowed = len(table[0]), self._allowance(table[2])
        if count > allowed:
            kept = list(_extremes(table[0], allowed))
            table = [[column[at] for at in kept] for column in table]
        columns = Columns(table[0], table[1], table[2], count - len(table[0]), table[3:])
        self._allowed = min(max(self._allowed - len(columns.values), 0), MOST_SAVED)
        self._queue.add(self._name, self._attributes, columns)

    def _allowance(self, steps: Sequence[int]) -> int:
        before, self._packed_at = self._packed_at, time.monotonic()
        # Counting the steps is slow, and a sample of them gives no more than their number.
        counted = steps[:: PER_STEP // 2] if self._allowed >= len(steps) else steps
        new_steps = len(set(counted)) - (steps[0] == self._last_step)
        self._allowed += PER_STEP * new_steps + PER_SECOND * (self._packed_at - before)
        self._last_step = steps[-1]
        return int(self._allowed)

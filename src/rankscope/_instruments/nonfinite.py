"""Values that are not finite. They stay out of their series, and are made known beside them."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from rankscope._base import names
from rankscope._base.records import WARN, Attributes

if TYPE_CHECKING:
    from rankscope._telemetry.registry import Feed, MetricSeries, Registry

_MAX_NAMES = _MAX_SERIES = 2_000


class Nonfinite:
    def __init__(
        self, registry: Registry, send_event: Callable[[str, int, int, str, Attributes], None]
    ) -> None:
        self._registry, self._send_event = registry, send_event
        self._names: set[str] = set()
        self._series: set[object] = set()
        self._marks: dict[MetricSeries, Feed] = {}
        self.latest: dict[object, Attributes | None] = {}
        """The series whose newest value is not finite. A gauge has its mark of being stale."""

    def note(
        self,
        series: object,
        name: str,
        value: float,
        labels: Attributes,
        is_gauge: bool,
        step: int | None,
    ) -> bool:
        """Each value that is not finite, and the next that is. True if a gauge's mark changed."""
        stale = None
        if math.isfinite(value):
            before = self.latest.pop(series, None)
        else:
            self._count(name, value, labels, step)
            if series not in self._series and len(self._series) >= _MAX_SERIES:
                return False
            self._series.add(series)
            if is_gauge:
                stale = labels | {names.METRIC_NAME: name, names.METRIC_VALUE: str(value)}
            before, self.latest[series] = self.latest.get(series), stale
        if stale != before:
            for mark, is_on in ((before, 0), (stale, 1)):
                if mark:
                    self._switch(mark, is_on)
        return stale != before

    def _switch(self, mark: Attributes, is_on: int) -> None:
        """Folded at once, so that the mark's exemplar has the exact time."""
        series = self._registry.series(names.STALE, "gauge", "", mark)
        if series not in self._marks:
            self._marks[series] = self._registry.feed(series)
        self._marks[series].pending.append(is_on)
        self._registry.fold(self._marks[series])

    def _count(self, name: str, value: float, labels: Attributes, step: int | None) -> None:
        if name not in self._names and len(self._names) >= _MAX_NAMES:
            name = names.OVERFLOW
        group = {names.GROUP: labels[names.GROUP]} if names.GROUP in labels else {}
        own = {names.METRIC_NAME: name} | group
        self._registry.record(names.NONFINITE, "counter", 1, own)
        if name not in self._names:
            self._names.add(name)
            facts = own | {names.METRIC_VALUE: str(value)}
            facts |= {} if step is None else {names.STEP_NUMBER: step}
            body = f"metric {name} is {value}"
            self._send_event(names.NONFINITE, time.time_ns(), WARN, body, facts)

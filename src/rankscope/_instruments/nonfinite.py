"""NaN and infinite values. They stay out of their series, and are counted and flagged beside it."""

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
        self._flags: dict[MetricSeries, Feed] = {}
        self.latest: dict[object, Attributes | None] = {}
        """The series whose newest value is not finite, each gauge with its stale flag's labels."""

    def note(
        self,
        series: object,
        name: str,
        value: float,
        labels: Attributes,
        is_gauge: bool,
        step: int | None,
    ) -> bool:
        """Take a non-finite value, or the next finite one. True if a gauge's stale flag changed."""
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
            for flag, is_on in ((before, 0), (stale, 1)):
                if flag:
                    self._switch(flag, is_on)
        return stale != before

    def _switch(self, flag: Attributes, is_on: int) -> None:
        """The flag is folded at once, so that its exemplar has the exact time."""
        series = self._registry.series(names.STALE, "gauge", "", flag)
        if series not in self._flags:
            self._flags[series] = self._registry.feed(series)
        self._flags[series].pending.append(is_on)
        self._registry.fold(self._flags[series])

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

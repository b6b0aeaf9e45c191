"""Turning `put_metric`'s arguments into series: their names, kinds, limits and odd values."""

from __future__ import annotations

import math
import operator
import re
import sys
import zlib
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from time import time
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from rankscope._base import names
from rankscope._base.errors import contain, count_dropped, reraise_signal, warn_once
from rankscope._base.records import Attributes, Kind
from rankscope._base.state import process
from rankscope._base.values import INT64, Cleaner, as_number
from rankscope._instruments import accelerator
from rankscope._instruments.nonfinite import Nonfinite
from rankscope._instruments.readback import local_value, readback
from rankscope._model.values import NO_STEP
from rankscope._telemetry import runtime
from rankscope._telemetry.value_log import step_clock

if TYPE_CHECKING:
    from rankscope._telemetry.pipeline import Pipeline
    from rankscope._telemetry.registry import Feed, Registry

KINDS = ("counter", "gauge", "histogram")
MAX_NAMES = 2_000
MAX_SERIES_PER_NAME = 1_000
MAX_SERIES = 10_000
MAX_LABELS = 32
# The thread that records this many pending values folds them into the series, to bound memory.
FOLD_AT = 2048
LARGEST = sys.float_info.max

_LEGAL_NAME = re.compile(r"[A-Za-z][-_./A-Za-z0-9]{0,229}")
_COUNTER_ENDINGS = (".success", ".failure", ".count", "_total")
_RESERVED = (
    *(names.PROF_CALLS, names.PROF_DURATION, names.DROPPED),
    *(names.NONFINITE, names.STALE, names.OVERFLOW),
)

# The cache that makes `put_metric` cheaper than torch's null one, for calls with no attributes.
# It maps a group, and then a name or a (name, kind), to the pending list, the least valid value,
# and the rows of the gauge's `ValueLog`.
_shortcuts: dict[Any, dict[Any, tuple[list[float], float, list[Any] | None]]] = {}
_tensor_type: type | None = None


class ValueListener(Protocol):
    """Is told a series' first value, each non-finite value, and the next finite one after those."""

    def current_step(self) -> int: ...

    def note_metric(self, series: object, name: str, value: float, step: int) -> None: ...


listener: ValueListener | None = None


class _MetricCall(NamedTuple):
    """A call of `put_metric` without its value, which may still be on a GPU."""

    key: object
    name: str
    kind: Kind | None
    unit: str
    labels: Attributes
    own_step: int
    """The process's own step, for the listener."""
    step: int
    """As in `Columns.steps`."""
    time: float


def legal_name(name: str) -> str:
    """A valid instrument name. A name that had to change gets a checksum, to stay distinct."""
    if _LEGAL_NAME.fullmatch(name) and name not in _RESERVED:
        return name
    stem = re.sub(r"[^-_./A-Za-z0-9]+", "_", name).strip("_")[:200] or "metric"
    return f"{stem if stem[0].isalpha() else 'metric_' + stem}_{zlib.crc32(name.encode()):08x}"


def infer_kind(name: str) -> Kind | None:
    """The kind that a name implies. None stands for a gauge with a histogram beside it."""
    if name.endswith(_COUNTER_ENDINGS):
        return "counter"
    return "histogram" if name.endswith(".ms") else None


class Meter:
    @staticmethod
    def of(pipeline: Pipeline) -> Meter:
        return Meter(
            pipeline.cleaner,
            pipeline.registry,
            pipeline.send_event,
            lambda: runtime.started() is pipeline,
        )

    def __init__(
        self,
        cleaner: Cleaner,
        registry: Registry,
        send_event: Callable[[str, int, int, str, Attributes], None],
        is_current: Callable[[], bool],
    ) -> None:
        self._cleaner, self._registry = cleaner, registry
        self._is_current = is_current
        self.nonfinite = Nonfinite(registry, send_event)
        self._feeds: dict[object, Feed] = {}
        self._instruments: dict[str, tuple[Kind, str]] = {}
        self._series_by_name: Counter[str] = Counter()
        self._from_device: set[str] = set()

    def record(
        self,
        given_name: Any,
        value: Any,
        group: Any,
        kind: Kind | None,
        unit: str,
        attributes: Mapping[str, Any] | None,
        given_step: Any,
    ) -> None:
        name = self._cleaner.label(given_name, 1024)
        labels = self._labels(group, attributes)
        key = (name, kind, frozenset(labels.items()))
        step = step_clock.stamp(None if given_step is None else _valid_step(given_step, name))
        own_step = listener.current_step() if listener else 0
        call = _MetricCall(key, name, kind, unit, labels, own_step, step, time())
        feed, is_float = None, type(value) is float
        if not is_float and _is_on_device(value):
            if len(self._from_device) < MAX_NAMES:
                self._from_device.add(name)
            if reason := readback.read_later(local_value(value), partial(self._add_late, call)):
                count_dropped("metrics", reason)
        elif name in self._from_device:
            readback.deliver_in_turn(_number(value), partial(self._add_late, call))
        else:
            if readback.pending:
                readback.collect()
            feed = self._add(call, value if is_float else _number(value))
        if not attributes and type(given_name) is type(group) is str and self._is_current():
            shortcut = (given_name, kind) if kind else given_name
            if feed and key in self._feeds:
                least = 0 if (kind or infer_kind(name)) == "counter" else -LARGEST
                rows = feed.log.rows if feed.log else None
                _shortcuts.setdefault(group, {})[shortcut] = (feed.pending, least, rows)
            else:  # The next value must not skip these checks, or overtake this one.
                _shortcuts.get(group, {}).pop(shortcut, None)

    def _add_late(self, call: _MetricCall, value: Any) -> None:
        try:
            self._add(call, int(value) if type(value) is bool else value)
        except Exception as error:
            contain("recording a metric", error)

    def _add(self, call: _MetricCall, number: float | str) -> Feed | None:
        key, name, kind, unit, labels, step, logged_step, at = call
        used_as = kind or infer_kind(name) or "gauge"
        if isinstance(number, str) or (used_as == "counter" and -LARGEST <= number < 0):
            wanted = "it takes one number" if type(number) is str else "a counter cannot go down"
            warn_once(f"dropped {number} given for metric {name!r}: {wanted}", key=("value", name))
            count_dropped("metrics", "invalid_value")
            return None
        is_finite, feed = -LARGEST <= number <= LARGEST, self._feeds.get(key)
        if not (is_finite or isinstance(number, float)):  # The integer is too large for a float.
            number = math.inf if number > 0 else -math.inf
        is_notable = not is_finite or key in self.nonfinite.latest
        shown_step = logged_step if logged_step >= 0 else step if listener else None
        stale_changed = is_notable and self.nonfinite.note(
            key, name, number, labels, used_as == "gauge", shown_step
        )
        if is_finite:
            is_new = feed is None
            feed = feed or self._new_feed(key, name, kind, unit, labels)
            is_notable |= is_new and key in self._feeds
            feed.pending.append(number)
        elif used_as == "gauge" and self._registry.values:
            feed = feed or self._new_feed(key, name, kind, unit, labels)
        if feed:
            feed.log_value(number, logged_step, at)
        # Values get their time when folded, and no finite value's time may lie in a run of NaNs.
        if feed and (stale_changed or feed.waiting >= FOLD_AT):
            self._registry.fold(feed)
        if is_notable and listener:
            listener.note_metric(key, name, number, step)
        return feed if is_finite else None

    def _labels(self, group: Any, attributes: Mapping[str, Any] | None) -> Attributes:
        clean = self._cleaner
        labels = {} if attributes is None else clean.labels(attributes, MAX_LABELS)
        labels[names.GROUP] = clean.label(group or names.DEFAULT_GROUP)
        return labels

    def _new_feed(
        self, key: object, name: str, kind: Kind | None, unit: str, labels: Attributes
    ) -> Feed:
        registry = self._registry
        known = name in self._series_by_name
        full = len(self._feeds) >= MAX_SERIES
        if not known and (full or len(self._series_by_name) >= MAX_NAMES):
            warn_once(
                f"too many metrics at {name!r} (the limits are {MAX_NAMES:,} names and "
                f"{MAX_SERIES:,} series); new names are only counted, in {names.OVERFLOW}",
                key="metric names",
            )
            if names.OVERFLOW not in self._feeds:
                tally = registry.series(
                    names.OVERFLOW, "counter", "", {names.SERIES_OVERFLOW: True}
                )
                self._feeds[names.OVERFLOW] = registry.feed(tally=tally)
            return self._feeds[names.OVERFLOW]
        if full or self._series_by_name[name] >= MAX_SERIES_PER_NAME:
            warn_once(
                f"metric {name!r} has too many series (the limits are {MAX_SERIES_PER_NAME:,} a "
                f"name and {MAX_SERIES:,} in all); the rest share {names.SERIES_OVERFLOW}=true",
                key=("series", name),
            )
            key = (name, kind)
            labels = {names.GROUP: labels[names.GROUP], names.SERIES_OVERFLOW: True}
            if key in self._feeds:
                return self._feeds[key]
        self._series_by_name[name] += 1
        legal = legal_name(name)
        if legal != name:
            labels = labels | {names.METRIC_NAME: name}
        kind = kind or infer_kind(name)
        unit = self._cleaner.label(unit or "")[:63] or ("ms" if name.endswith(".ms") else "")
        wanted: list[tuple[str, Kind]] = [(legal, kind or "gauge")]
        if kind is None:
            wanted.append((legal + names.DISTRIBUTION_SUFFIX, "histogram"))
        series = [registry.series(*self._instrument(*each, unit), labels) for each in wanted]
        return self._feeds.setdefault(key, registry.feed(*series))

    def _instrument(self, name: str, kind: Kind, unit: str) -> tuple[str, Kind, str]:
        """A name has one kind and one unit: those of its first use."""
        first_kind, first_unit = self._instruments.setdefault(name, (kind, unit))
        if kind == first_kind:
            return name, kind, first_unit
        renamed = f"{name}.{kind}"
        warn_once(f"metric {name!r} is a {first_kind}; its values as a {kind} go to {renamed!r}")
        return self._instrument(renamed, kind, unit)


def _valid_step(step: Any, name: str) -> int | None:
    try:
        if type(step) is not bool and getattr(
            step, "is_cpu", True
        ):  # A device would be waited for.
            is_whole = isinstance(step, float) and step.is_integer()
            if 0 <= (number := int(step) if is_whole else operator.index(step)) < INT64:
                return number
    except TypeError as error:
        reraise_signal(error)
    given = f"step={step:g}" if type(step) is float else f"the {type(step).__name__} given as step"
    problem = f"ignoring {given} for metric {name!r}: a step is a whole number from 0, on the host"
    warn_once(problem, key=("step", name))
    return None


def _is_on_device(value: Any) -> bool:
    if not accelerator.holds(value):
        return False
    return bool(local_value(value).numel() == 1 and not value.is_complex())


def _number(value: Any) -> float | str:
    """The value as a number, or else a description of its type for a warning."""
    global _tensor_type
    if type(value) is getattr(sys.modules.get("torch"), "Tensor", None):
        _tensor_type = type(value)
    # A tensor on a GPU that comes here has several elements. Trying to convert it could wait.
    number = None if accelerator.holds(value) else as_number(value)
    return f"a {type(value).__name__}" if number is None else number


def took_shortcut(group: Any, key: Any, value: Any, step: Any) -> bool:
    """Record a finite value of a metric that is in the cache. False if `Meter` has to record it."""
    kind = type(value)
    if kind is not float:
        if kind is _tensor_type and value.is_cpu:
            try:
                value = value.item()
            except Exception as error:
                reraise_signal(error)
                return False
            kind = type(value)
        if kind is not float and kind is not int:
            return False
    try:
        pending, least, rows = _shortcuts[group][key]
    except (KeyError, TypeError):
        return False
    if step is None:
        step = NO_STEP if (count := step_clock.count) is None else ~count
    elif type(step) is not int or not 0 <= step < INT64:
        return False
    elif step_clock.count is not None:
        step_clock.stamp(step)
    if least <= value < LARGEST and len(pending) < FOLD_AT:
        pending.append(value)
        if rows is not None:
            rows.extend((value, time(), step))
        return True
    return False


def record_value(
    name: Any,
    value: Any,
    group: Any,
    kind: Kind | None = None,
    unit: str = "",
    attributes: Mapping[str, Any] | None = None,
    step: Any = None,
) -> None:
    if attributes is None and took_shortcut(group, (name, kind) if kind else name, value, step):
        return
    try:
        if pipeline := runtime.current():
            pipeline.attachment(Meter.of).record(name, value, group, kind, unit, attributes, step)
    except Exception as error:
        contain("recording a metric", error)
        count_dropped("metrics", "invalid_value")


process.on_change.append(_shortcuts.clear)
